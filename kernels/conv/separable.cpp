#include "kernels/conv/separable.h"

#include <algorithm>

#include "kernels/conv/window_rows.h"

namespace rushlight::kernels {
namespace {

// A row is one product, which must be tall enough to pay for reading all the weights.
constexpr int64_t kLeastWidth = 24;
constexpr int64_t kLeastRowsOfAThread = 3;

// What a thread keeps from one part of its work to the next.
struct Worker {
  Stencil stencil;
  std::optional<RowRing> expanded;  // The input of the depthwise convolution, if the dense one makes it.
  Scratch filtered;                 // One row.
};

bool is_dense(const SeparableStage& stage) { return stage.convolver->kind() == Convolver::Kind::kDense; }

}  // namespace

bool pays_by_rows(std::span<const SeparableStage> stages) {
  return std::ranges::all_of(stages, [&](const SeparableStage& stage) {
    const Geometry& g = stage.prepared->planar;
    // A thread must have enough rows to make up for those at their edges, which its neighbours expand too.
    const bool has_rows_for_all = stage.prepared->output_shape[0] * g.output[0] >= kLeastRowsOfAThread * thread_count();
    return element_count(g.input) > 0 && g.output[1] >= kLeastWidth && has_rows_for_all &&
           !stage.prepared->tries_winograd;
  });
}

void convolve_by_rows(const Sources& sources, std::span<const SeparableStage> stages, const Tensor& y) {
  const bool expands = is_dense(stages.front());
  const bool projects = is_dense(stages.back());
  const SeparableStage& depthwise = stages[expands ? 1 : 0];
  const Geometry& g = depthwise.prepared->planar;
  const int64_t channels = depthwise.convolver->outputs();
  const int64_t row_size = g.output[1] * y.size(1);
  const Tensor x = expands ? Tensor{} : sources.joined();
  const auto windows = expands ? std::make_unique<WindowRows>(sources.images, *stages[0].prepared->windows) : nullptr;
  PerThread<Worker> workers;
  share_work(y.size(0) * g.output[0], 1, [&](int64_t begin, int64_t end) {
    Worker& own = workers.get([&] {
      Worker worker{depthwise.convolver->stencil(g), std::nullopt, Scratch(g.output[1] * channels)};
      if (windows) worker.expanded.emplace(g, channels);
      return worker;
    });
    const auto source = [&](int64_t row) {
      if (!own.expanded) return floats(x) + row * g.input[1] * channels;
      return own.expanded->get(row, [&](float* out) {
        multiply(windows->rows(row * g.input[1], g.input[1]), stages[0].convolver->panels(),
                 {out, channels, stages[0].steps});
      });
    };
    float* filtered = own.filtered.data();
    for (int64_t row = begin; row < end; ++row) {
      const Destination out{y.data_ptr<float>() + row * row_size, y.size(1), stages.back().steps.at(row * row_size, 0)};
      own.stencil.write_row(row, source, projects ? filtered : static_cast<float*>(out.data),
                            projects ? depthwise.steps : out.epilogue);
      if (projects) multiply(Rows::of(filtered, g.output[1], channels), stages.back().convolver->panels(), out);
    }
  });
}

}  // namespace rushlight::kernels
