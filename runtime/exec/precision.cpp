#include "runtime/exec/precision.h"

#include <ATen/ATen.h>

#include <mutex>

#include "rushlight/plan.h"

namespace rushlight {
namespace {

Value rounded_to_half(const Value& value, bool saturate) {
  constexpr double kLargest = 65504;
  constexpr double kSmallest = 0x1p-24;
  if (value.element_type() != ElementType::kFloat) return value;
  Tensor x = value.tensor();
  if (saturate) x = at::where(x.isfinite(), x.sign() * x.abs().clamp(kSmallest, kLargest), x);
  return x.to(at::kHalf).to(at::kFloat);
}

bool is_tf32_allowed() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

// cuBLAS can be given TF32 only for the whole process. The last run that asked for it takes it back.
void count_tf32_runs(int change) {
  static std::mutex mutex;
  static int runs = 0;
  static at::Float32Precision before;
  const std::scoped_lock lock(mutex);
  at::Context& settings = at::globalContext();
  if (runs == 0) before = settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  runs += change;
  settings.setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL,
                               runs > 0 ? at::Float32Precision::TF32 : before);
}

}  // namespace

Value widen_to_float64(const Value& value) {
  if (value.is_sequence()) {
    Sequence wide;
    for (const Value& item : value.sequence().items) wide.items.push_back(widen_to_float64(item));
    return wide;
  }
  return value.is_tensor() && is_real(value.tensor().scalar_type()) ? value.tensor().to(at::kDouble) : value;
}

Kernel with_float64_outputs(Kernel kernel) {
  const Positions host_inputs = kernel.host_inputs();
  return Kernel([kernel = std::move(kernel)](Call& call) {
           kernel(call);
           for (size_t i = 0; i < call.output_count(); ++i) {
             if (call.output(i).is_tensor()) call.set(i, widen_to_float64(call.output(i)));
           }
         })
      .reading_on_host(host_inputs);
}

Kernel with_float16_rounding(Kernel kernel, Positions constants) {
  const Positions host_inputs = kernel.host_inputs();
  return Kernel([=, kernel = std::move(kernel)](Call& call) {
           std::vector<Value> inputs;
           for (size_t i = 0; i < call.input_count(); ++i)
             inputs.push_back(host_inputs.has(i) ? call.input(i) : rounded_to_half(call.input(i), constants.has(i)));
           const auto outputs = run_kernel(kernel, std::move(inputs), call.output_count(), call.context());
           for (size_t i = 0; i < outputs.size(); ++i) call.set(i, rounded_to_half(outputs[i], false));
         })
      .reading_on_host(host_inputs);
}

Tf32Choice::Tf32Choice(bool allowed) {
  if (allowed) {
    count_tf32_runs(1);
  } else {
    // cuBLASLt does not look at the guard.
    at::Context& settings = at::globalContext();
    require(settings.blasPreferredBackend() != at::BlasBackend::Cublaslt || !is_tf32_allowed(),
            "this process prefers cuBLASLt and allows TF32, which would lower the precision; change either, or ask for "
            "precision tf32");
    forbidden_.emplace();
  }
}

Tf32Choice::~Tf32Choice() {
  if (!forbidden_) count_tf32_runs(-1);
}

}  // namespace rushlight
