// Running a model in another precision than it declares.
#pragma once

#include <ATen/Context.h>

#include "rushlight/registry.h"

namespace rushlight {

/// Whatever narrower type the kernel chose, the next one gets a double.
Kernel with_float64_outputs(Kernel kernel);

/// Rounds the floats that the kernel reads and writes to float16. `constants` saturate, as converters make them.
Kernel with_float16_rounding(Kernel kernel, Positions constants);

/// Chooses for the calling thread whether CUDA may multiply floats as TF32.
class Tf32Choice {
 public:
  explicit Tf32Choice(bool allowed);
  Tf32Choice(const Tf32Choice&) = delete;
  Tf32Choice& operator=(const Tf32Choice&) = delete;
  ~Tf32Choice();

 private:
  std::optional<at::NoTF32Guard> forbidden_;
};

}  // namespace rushlight
