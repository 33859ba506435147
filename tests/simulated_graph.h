// The simulated device's memory, and its counterpart of a CUDA graph.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "rushlight/device_graph.h"

namespace rushlight::test {

/// It holds NaN once it is freed, so that a graph that still reads it goes wrong.
class Block {
 public:
  explicit Block(size_t size);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  void* address() const { return address_; }
  size_t size() const { return size_; }
  void spoil() const;

 private:
  void* address_;
  size_t size_;
};

/// Turns the address of a block into the one that the device shows, and back.
void* flipped(const void* address);
/// The same memory as a tensor of the host, which does not keep it alive.
at::Tensor on_host(const at::Tensor& x);

/// Like a CUDA graph, it knows only addresses and the arguments of kernels, and a capture leaves no results behind.
class SimulatedGraph final : public DeviceGraph {
 public:
  /// Null unless this thread is capturing.
  static SimulatedGraph* capturing();

  void capture(c10::function_ref<void()> work) override;
  void bypass(c10::function_ref<void()> work) override;
  void replay() override;
  size_t reserved_bytes() const override;

  void reserve(std::shared_ptr<Block> block) { blocks_.push_back(std::move(block)); }
  void add_copy(const at::Tensor& from, const at::Tensor& to);
  void add_kernel(const c10::OperatorHandle& op, torch::jit::Stack arguments, torch::jit::Stack results);

 private:
  std::vector<std::shared_ptr<Block>> blocks_;
  std::vector<std::function<void()>> steps_;
};

}  // namespace rushlight::test
