#include "tests/simulated_graph.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>

#include "tests/simulated_device.h"

namespace rushlight::test {
namespace {

thread_local SimulatedGraph* current_graph = nullptr;

void run_with(SimulatedGraph* graph, c10::function_ref<void()> work) {
  const auto restore = c10::make_scope_exit([before = std::exchange(current_graph, graph)] { current_graph = before; });
  work();
}

// A number from the host is an argument of the kernel, and so is fixed at the capture.
c10::IValue as_recorded(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined())
    return value.toTensor().is_cpu() ? value.toTensor().clone() : on_host(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) items.push_back(as_recorded(item));
  return items;
}

}  // namespace

Block::Block(size_t size) : address_(c10::alloc_cpu(size + 1)), size_(size) {}

Block::~Block() {
  spoil();
  c10::free_cpu(address_);
}

void Block::spoil() const { std::memset(address_, 0xFF, size_); }

void* flipped(const void* address) {
  // With this bit an address is invalid, so code that reads device memory directly crashes.
  constexpr uintptr_t kInvalid = uintptr_t{1} << 60;
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kInvalid);  // NOLINT(performance-no-int-to-ptr)
}

at::Tensor on_host(const at::Tensor& x) {
  if (x.is_cpu()) return x;
  return x.numel() == 0 ? at::empty(x.sizes(), x.scalar_type())
                        : at::from_blob(flipped(x.const_data_ptr()), x.sizes(), x.strides(), x.scalar_type());
}

SimulatedGraph* SimulatedGraph::capturing() { return current_graph; }

void SimulatedGraph::capture(c10::function_ref<void()> work) {
  constexpr c10::StreamId kCaptureStream = -1;
  const c10::StreamGuard switched(c10::Stream(c10::Stream::UNSAFE, simulated_device(), kCaptureStream));
  const auto undo = c10::make_scope_exit([&] { std::ranges::for_each(blocks_, &Block::spoil); });
  run_with(this, work);
}

void SimulatedGraph::bypass(c10::function_ref<void()> work) { run_with(nullptr, work); }

void SimulatedGraph::replay() {
  for (const auto& step : steps_) step();
}

size_t SimulatedGraph::reserved_bytes() const {
  size_t bytes = 0;
  for (const auto& block : blocks_) bytes += block->size();
  return bytes;
}

void SimulatedGraph::add_copy(const at::Tensor& from, const at::Tensor& to) {
  steps_.emplace_back([from = on_host(from), to = on_host(to)] { to.copy_(from); });
}

void SimulatedGraph::add_kernel(const c10::OperatorHandle& op, torch::jit::Stack arguments, torch::jit::Stack results) {
  for (auto* values : {&arguments, &results}) std::ranges::transform(*values, values->begin(), as_recorded);
  steps_.emplace_back([op, arguments, results] {
    torch::jit::Stack stack = arguments;
    op.callBoxed(stack);
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].isTensor() && results[i].toTensor().defined()) results[i].toTensor().copy_(stack[i].toTensor());
    }
  });
}

}  // namespace rushlight::test
