#pragma once

#include <unordered_map>

#include "rushlight/device.h"
#include "rushlight/registry.h"

namespace rushlight {

/// Whether a node must run on the host, given the type of its input `index`.
bool needs_host(Placement placement, size_t index, ElementType type);

/// Wraps the kernel of a node so that it runs on the device or on the host, with all inputs in that place.
/// `constants` has the inputs that are known at load, and none for the others.
Kernel with_placement(Kernel kernel, const Node& node, Placement placement, at::Device device,
                      const std::vector<Value>& constants);

/// Collects what `fail_later_if` is told on this thread.
class DeferredChecks {
 public:
  DeferredChecks();
  DeferredChecks(const DeferredChecks&) = delete;
  DeferredChecks& operator=(const DeferredChecks&) = delete;
  ~DeferredChecks();

  void add(const Tensor& failed, std::string message);
  /// Throws for the first check that failed.
  void settle() const;

 private:
  DeferredChecks* outer_;
  std::unordered_map<std::string, size_t> positions_;
  std::vector<Tensor> flags_;
};

/// Throws unless the device exists. Gives it with its index filled in.
at::Device resolve_device(at::Device device);

}  // namespace rushlight
