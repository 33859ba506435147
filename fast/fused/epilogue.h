#pragma once

#include "fast/descriptions.h"

namespace rushlight::fast {

/// An Epilogue as the kernels take it.
class BoundEpilogue {
 public:
  explicit BoundEpilogue(const Epilogue& epilogue);

  bool has_residual() const { return has_residual_; }
  /// All but the residual.
  const simd::Epilogue& steps() const { return steps_; }

  /// Has `fill(simd::Epilogue)` write `y`, and gives the node's output.
  template <class Fill>
  Tensor apply(const Call& call, const Tensor& y, const Fill& fill) const {
    const Tensor residual = has_residual_ ? residual_for(call, y) : Tensor{};
    const bool widens = residual.defined() && residual.sizes() != y.sizes();
    simd::Epilogue steps = widens ? simd::Epilogue{.bias = steps_.bias} : steps_;
    if (!widens) steps.residual = floats(residual);
    if (y.numel() > 0) fill(steps);
    return widens ? activated(y + residual) : y;
  }

 private:
  /// Laid out like `y`, unless adding it makes the result larger.
  static Tensor residual_for(const Call& call, const Tensor& y);
  Tensor activated(const Tensor& sum) const;

  Tensor bias_;
  bool has_residual_;
  simd::Epilogue steps_;
};

}  // namespace rushlight::fast
