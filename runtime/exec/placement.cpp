#include "runtime/exec/placement.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "rushlight/plan.h"

namespace rushlight {
namespace {

thread_local DeferredChecks* current_checks = nullptr;
thread_local const std::string* current_node = nullptr;

template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = previous_; }

 private:
  T& variable_;
  T previous_;
};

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
    const Override<const std::string*> naming(current_node, &label_);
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
  return carrier.decode(carrier.encode(value).to(place));
}

void synchronize(at::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(resolve_device(device).index());
}

at::Device resolve_device(at::Device device) {
  if (device.is_cpu()) return at::kCPU;
  require(!device.is_cuda() || at::hasCUDA(),
          "CUDA is not available: this libtorch was built without it, or finds no GPU");
  const c10::impl::VirtualGuardImpl devices(device.type());
  require(device.index() < devices.deviceCount(), "there is no device {}", device.str());
  return device.has_index() ? device : devices.getDevice();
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

DeferredChecks::DeferredChecks() : outer_(std::exchange(current_checks, this)) {}
DeferredChecks::~DeferredChecks() { current_checks = outer_; }

void DeferredChecks::add(const Tensor& failed, std::string message) {
  const auto [entry, is_new] = positions_.emplace(std::move(message), flags_.size());
  if (is_new) {
    flags_.push_back(failed.any());
  } else {
    flags_[entry->second].logical_or_(failed.any());
  }
}

void DeferredChecks::settle() const {
  if (flags_.empty()) return;
  const Ints flags = to_ints(at::stack(flags_));
  const auto first = static_cast<size_t>(std::ranges::find(flags, 1) - flags.begin());
  for (const auto& [message, position] : positions_) require(position != first, "{}", message);
}

void fail_later_if(const Tensor& failed, std::string_view cause) {
  if (current_checks && current_node) {
    current_checks->add(failed, text("{}: {}", *current_node, cause));
  } else {
    require(!failed.any().item<bool>(), "{}", cause);
  }
}

}  // namespace rushlight
