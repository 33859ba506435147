// Where values live when a session runs on an accelerator.
#pragma once

#include <string_view>

#include "rushlight/value.h"

namespace RUSHLIGHT_API rushlight {

/// A tensor of at most this many elements that arises on the host stays there: it is likely a shape or a counter.
inline constexpr int64_t kLargestHostTensor = 64;

/// Whether devices hold this type. Strings, float8, and integers that ATen has no kernels for stay on the host.
bool device_holds(ElementType type);
/// The value on `device`, as far as that can hold it. What is there already is not copied.
Value move_to(at::Device device, const Value& value);
/// As `tensor.to(options)`, but a copy from the host joins the device's queue instead of waiting for it to empty.
/// The caller may change or free `tensor` at once.
Tensor upload(const Tensor& tensor, const at::TensorOptions& options);
/// Waits until the device has done all the work that it was given.
void synchronize(at::Device device);

/// Fails the run with `cause` if an element of `failed` is true. Reading it now would stall the device, so all
/// such checks are read together, after the last node.
void fail_later_if(const Tensor& failed, std::string_view cause);

}  // namespace RUSHLIGHT_API rushlight
