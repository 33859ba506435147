#include "runtime/exec/placement.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "runtime/exec/device_run.h"
#include "rushlight/carrier.h"

namespace rushlight {
namespace {

bool is_on_device(const Value& value) {
  if (value.is_sequence()) return std::ranges::any_of(value.sequence().items, is_on_device);
  return value.is_tensor() && !value.tensor().is_cpu();
}

class Placed {
 public:
  Placed(Kernel kernel, const Node& node, Placement placement, at::Device device, const std::vector<Value>& constants)
      : kernel_(std::move(kernel)), label_(node.label()), placement_(placement), device_(device) {
    const bool may_use_device = placement != Placement::kHost && placement != Placement::kAnywhere;
    for (size_t i = 0; i < constants.size(); ++i) {
      const bool is_wanted = may_use_device && !kernel_.host_inputs().has(i);
      device_constants_.push_back(is_wanted ? move_to(device, constants[i]) : Value{});
    }
  }

  void operator()(Call& call) const {
    if (placement_ == Placement::kAnywhere) {
      kernel_(call);
      return;
    }
    const Override<const std::string*> naming(running_node, &label_);
    if (belongs_on_device(call)) {
      try {
        run_on(device_, call);
        return;
      } catch (const c10::NotImplementedError&) {  // NOLINT(bugprone-empty-catch): the host has every kernel.
      }
    }
    run_on(at::kCPU, call);
  }

 private:
  bool belongs_on_device(const Call& call) const {
    bool any_there = false;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (kernel_.host_inputs().has(i)) continue;
      if (needs_host(placement_, i, call.input(i).element_type())) return false;
      any_there |= is_on_device(call.input(i));
    }
    return any_there;
  }

  void run_on(at::Device place, Call& call) const {
    std::vector<Value> inputs;
    for (size_t i = 0; i < call.input_count(); ++i) {
      const at::Device wanted = kernel_.host_inputs().has(i) ? at::kCPU : place;
      const bool is_uploaded = !wanted.is_cpu() && !device_constants_[i].is_none();
      inputs.push_back(is_uploaded ? device_constants_[i] : move_to(wanted, call.input(i)));
    }
    const Override creating(call.context().device, place);
    const std::vector<Value> outputs = run_kernel(kernel_, std::move(inputs), call.output_count(), call.context());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const bool is_large = outputs[i].is_tensor() && outputs[i].tensor().numel() > kLargestHostTensor;
      call.set(i, is_large && placement_ != Placement::kHost ? move_to(device_, outputs[i]) : outputs[i]);
    }
  }

  Kernel kernel_;
  std::string label_;
  Placement placement_;
  at::Device device_;
  std::vector<Value> device_constants_;
};

}  // namespace

bool device_holds(ElementType type) {
  if (type == ElementType::kUndefined || type == ElementType::kString) return false;
  const at::ScalarType dtype = dtype_of(type);
  return is_real(dtype) || dtype == at::kBool || dtype == at::kByte ||
         (is_integer(dtype) && !is_unsigned(dtype) && bit_width(dtype) >= 8);
}

Value move_to(at::Device device, const Value& value) {
  if (value.is_sequence()) {
    Sequence moved;
    for (const Value& item : value.sequence().items) moved.items.push_back(move_to(device, item));
    return moved;
  }
  if (!value.is_tensor()) return value;
  const at::Device place = device_holds(value.element_type()) ? device : at::kCPU;
  if (value.tensor().device() == place) return value;
  const Carrier carrier(Carry::kBits, {&value, 1});
  return carrier.decode(upload(carrier.encode(value), place));
}

bool needs_host(Placement placement, size_t index, ElementType type) {
  if (placement == Placement::kHost || placement == Placement::kAnywhere) return placement == Placement::kHost;
  if (type == ElementType::kUndefined) return false;
  return !device_holds(type) || (placement == Placement::kDeviceIfReal && index == 0 && !is_real(dtype_of(type)));
}

Kernel with_placement(Kernel kernel, const Node& node, Placement placement, at::Device device,
                      const std::vector<Value>& constants) {
  const Positions host_inputs = kernel.host_inputs();
  return Kernel(Placed(std::move(kernel), node, placement, device, constants)).reading_on_host(host_inputs);
}

}  // namespace rushlight
