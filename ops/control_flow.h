#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// The axes and directions of a Scan of opset 9 or later, with the defaults filled in.
struct ScanLayout {
  size_t states;
  Ints input_axes;
  Ints input_reversed;
  Ints output_axes;
  Ints output_reversed;

  explicit ScanLayout(const Node& node);
};

Kernel loop_kernel(const Node& node, const Target& target);
Kernel scan_kernel(const Node& node, const Target& target);

}  // namespace rushlight::ops
