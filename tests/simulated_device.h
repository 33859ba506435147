// An accelerator that is really host memory, to test where values are placed.
#pragma once

#include "rushlight/context.h"

namespace rushlight::test {

/// As strict as CUDA: it rejects an operation that mixes its tensors with the host's, lacks integer products, and its
/// pointers cannot be read through. It has CUDA's flaws too: libtorch's fused attention overflows a large mask, and a
/// product with a row of biases follows the process's TF32 setting.
at::Device simulated_device();

/// What the tests of devices run on: the simulated one, unless the option `--device` names a real one.
at::Device test_device();
inline std::string real_device_name;

/// What has crossed between it and the host so far.
struct Traffic {
  int64_t waits = 0;  ///< Blocking copies in either direction, and operations that would make the host wait for CUDA.
  int64_t bytes_written = 0;
  int64_t bad_indices = 0;  ///< Kernels that were given one. Each would cost a process its CUDA context.
};
Traffic& traffic();

/// How often the host has waited between its making and the end of a run's last node.
class WaitCounter final : public Observer {
 public:
  void after(const Node& /*node*/, const Call& /*call*/) override { waits = traffic().waits - before_; }
  int64_t waits = -1;

 private:
  int64_t before_ = traffic().waits;
};

/// Allocations of more than this many bytes on the device fail.
size_t& device_capacity();

}  // namespace rushlight::test
