// An accelerator that is really host memory, to test where values are placed.
#pragma once

#include <ATen/core/Tensor.h>

namespace rushlight::test {

/// As strict as CUDA: it rejects an operation that mixes its tensors with the host's, lacks integer products, and its
/// pointers cannot be read through.
at::Device simulated_device();

/// What has crossed between it and the host so far.
struct Traffic {
  int64_t reads = 0;  ///< Copies to the host, and operations that would make CUDA wait.
  int64_t bytes_written = 0;
};
Traffic& traffic();

/// Allocations of more than this many bytes on the device fail.
size_t& device_capacity();

}  // namespace rushlight::test
