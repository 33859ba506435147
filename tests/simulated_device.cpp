#include "tests/simulated_device.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <numbers>
#include <set>

namespace rushlight::test {
namespace {

using at::Tensor;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// With this bit an address is invalid, so code that reads device memory directly crashes.
constexpr uintptr_t kInvalid = uintptr_t{1} << 60;

// The copies that the fallback makes stand for work on the device, not for traffic.
thread_local int fallback_depth = 0;

void* flipped(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kInvalid);  // NOLINT(performance-no-int-to-ptr)
}

thread_local c10::StreamId current_stream = 0;

void count_wait() {
  if (fallback_depth == 0) ++traffic().waits;
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, size <= device_capacity(), "the device is out of memory");
    void* block = c10::alloc_cpu(size + 1);
    return {flipped(block), block, c10::free_cpu, {kType, 0}};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(flipped(to), flipped(from), size);
  }
};
Memory memory;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return getDevice(); }
  c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), current_stream);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), std::exchange(current_stream, stream.id()));
  }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { count_wait(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { count_wait(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
};

Tensor on_host(const Tensor& x) {
  return x.is_cpu() || x.numel() == 0
             ? x
             : at::from_blob(flipped(x.const_data_ptr()), x.sizes(), x.strides(), x.scalar_type());
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) count_wait();
  if (fallback_depth == 0 && from.is_cpu()) traffic().bytes_written += static_cast<int64_t>(from.nbytes());
  on_host(to).copy_(on_host(from));
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is libtorch's.
const Tensor& resize(const Tensor& x, c10::SymIntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (x.sym_sizes() == sizes) return x;
  const Tensor fresh = at::empty_symint(sizes, x.options(), format);
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  return x;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

void check_as_cuda_would(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kWaiting{
      "aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::bincount",
      "aten::repeat_interleave",   "aten::_unique2"};
  static const std::set<std::string> kOnlyReal{"aten::mm",  "aten::bmm",   "aten::addmm",
                                               "aten::dot", "aten::addmv", "aten::baddbmm"};
  if (kWaiting.contains(name)) count_wait();
  const auto check = [&](const Tensor& x) {
    // As on CUDA, a scalar from the host may join in.
    TORCH_CHECK(!x.defined() || !x.is_cpu() || x.dim() == 0, name, " mixes the host and the device");
    TORCH_CHECK_NOT_IMPLEMENTED(!x.defined() || !kOnlyReal.contains(name) || x.is_floating_point() || x.is_complex(),
                                name, " takes no integers");
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), check);
  }
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_as_cuda_would(op.schema().name(), torch::jit::last(stack, op.schema().arguments().size()));
  ++fallback_depth;
  const auto leave = c10::make_scope_exit([] { --fallback_depth; });
  try {
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  } catch (const c10::Error& error) {
    const std::string_view message = error.what_without_backtrace();
    const auto says = [&](std::string_view words) { return message.contains(words); };
    if (says("out of bounds") || says("index out of range") || says("out of DATA bounds")) ++traffic().bad_indices;
    throw;
  }
}

// CUDA gives a product with a row of biases to cuBLASLt, which ignores NoTF32Guard.
Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, const at::Scalar& beta, const at::Scalar& alpha) {
  const bool rounds = bias.dim() == 1 && a.scalar_type() == at::kFloat &&
                      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
                          at::Float32Precision::TF32;
  constexpr int kDroppedBits = 13;
  const auto operand = [&](const Tensor& x) {
    return rounds ? x.view(at::kInt).bitwise_and(-(1 << kDroppedBits)).view(at::kFloat) : x;
  };
  return at::mm(operand(a), operand(b)) * alpha + bias * beta;
}

// CUDA's kernel for float takes powers of 2, so it scales the mask by log2(e). A row with no finite score gives zeros.
Tensor fused_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                       double /*dropout*/, bool /*is_causal*/, std::optional<double> scale, bool /*shares_heads*/) {
  Tensor scores = at::matmul(query, key.mT()) * scale.value_or(1 / std::sqrt(query.size(-1)));
  if (mask) scores = scores + *mask * std::numbers::log2e / std::numbers::log2e;
  return at::matmul(scores.softmax(-1).nan_to_num(0), value);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using Optional = std::optional<bool>;
  library.impl(
      "empty.memory_format", +[](at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                 std::optional<at::Device>, Optional, std::optional<at::MemoryFormat> format) {
        return Tensor(at::detail::empty_generic(sizes, &memory, kKeys, dtype.value_or(at::kFloat), format));
      });
  library.impl(
      "empty_strided", +[](at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                           std::optional<at::Layout>, std::optional<at::Device>, Optional) {
        return Tensor(at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, dtype.value_or(at::kFloat)));
      });
  library.impl("_copy_from", copy_from);
  library.impl(
      "_copy_from_and_resize",
      +[](const Tensor& from, const Tensor& to) { return copy_from(from, resize(to, from.sym_sizes(), {}), false); });
  library.impl("resize_", resize);
  library.impl("addmm", addmm);
  library.impl("scaled_dot_product_attention", fused_attention);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // These have kernels of their own on CUDA, so they must not be taken apart.
  for (const char* name : {"convolution", "_convolution", "native_layer_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace

at::Device simulated_device() {
  static const at::Device kDevice = [] {
    static Hooks hooks;
    c10::register_privateuse1_backend("simulated");
    at::RegisterPrivateUse1HooksInterface(&hooks);
    c10::SetAllocator(kType, &memory);
    return at::Device(kType, 0);
  }();
  return kDevice;
}

at::Device test_device() { return real_device_name.empty() ? simulated_device() : at::Device(real_device_name); }

Traffic& traffic() {
  thread_local Traffic counted;
  return counted;
}

size_t& device_capacity() {
  static size_t capacity = SIZE_MAX;
  return capacity;
}

}  // namespace rushlight::test
