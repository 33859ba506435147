// The layers that take images: convolutions, chains of them, and a lone BatchNormalization.
#include "fast/fused/epilogue.h"
#include "fast/fused/operators.h"
#include "kernels/conv/separable.h"
#include "kernels/normalization.h"

namespace rushlight::fast {
namespace {

// The inputs of a call, less the residual.
Sources sources_of(const Call& call, const BoundEpilogue& epilogue, int64_t rank) {
  Tensors images;
  for (size_t i = 0; i + (epilogue.has_residual() ? 1 : 0) < call.input_count(); ++i)
    images.push_back(call.input(i).tensor());
  return {std::move(images), rank};
}

struct BoundConv {
  Conv conv;
  Convolver convolver;
  BoundEpilogue epilogue;
  PerShape<Convolver::Prepared> prepared;

  explicit BoundConv(const Layer& layer)
      : conv(*layer.as<Conv>()),
        convolver(layer.weights, conv.convolution.groups, conv.is_transposed),
        epilogue(layer.epilogue) {}

  // Checks that an input of this shape fits.
  std::shared_ptr<const Convolver::Prepared> prepared_for(at::IntArrayRef input) const {
    return prepared.get(input, [&] {
      const at::IntArrayRef weights = convolver.weight_shape();
      return convolver.prepare(input, conv.is_transposed ? conv.convolution.transposed_geometry(input, weights)
                                                         : conv.convolution.geometry(input, weights));
    });
  }

  // `call` supplies the residual, if there is one.
  Tensor operator()(const Sources& sources, const Call& call) const {
    const auto plan = prepared_for(sources.shape);
    const Tensor y = allocate_channels_last(plan->output_shape);
    return epilogue.apply(call, y, [&](const simd::Epilogue& steps) {
      if (convolver(sources, y, *plan, steps)) return;
      call.context().note_decline();
      const Tensor x = sources.joined();
      y.copy_(conv.is_transposed ? conv.convolution.transposed(x, convolver.weights(), {})
                                 : conv.convolution(x, convolver.weights(), {}));
      finish_rows(y, y.size(1), steps);
    });
  }
};

Kernel convolve(const Node& node) {
  return [conv = BoundConv(*details_of<Layer>(&node))](Call& call) {
    call.set(0, conv(sources_of(call, conv.epilogue, std::ssize(conv.convolver.weight_shape())), call));
  };
}

Kernel convolve_chain(const Node& node) {
  const std::vector<Layer>& layers = details_of<SeparableConv>(&node)->chain;
  return [chain = std::vector<BoundConv>(layers.begin(), layers.end())](Call& call) {
    Sources sources = sources_of(call, chain.back().epilogue, 4);
    c10::SmallVector<SeparableStage, 3> stages;
    at::IntArrayRef shape = sources.shape;
    for (const BoundConv& conv : chain) {
      stages.push_back({&conv.convolver, conv.prepared_for(shape), conv.epilogue.steps()});
      shape = stages.back().prepared->output_shape;
    }
    if (!pays_by_rows(stages)) {
      for (const BoundConv& conv : chain) sources = Sources(conv(sources, call));
      call.set(0, sources.images[0]);
      return;
    }
    const Tensor y = allocate_channels_last(shape);
    call.set(0, chain.back().epilogue.apply(call, y, [&](const simd::Epilogue& steps) {
      stages.back().steps = steps;
      convolve_by_rows(sources, stages, y);
    }));
  };
}

Kernel scale_channels(const Node& node) {
  const Layer& layer = *details_of<Layer>(&node);
  return [mean = layer.as<ChannelAffine>()->mean, scale = layer.weights,
          epilogue = BoundEpilogue(layer.epilogue)](Call& call) {
    const Tensor& first = call.input(0).tensor();
    const bool is_one_channel = first.dim() == 1 && call.input_count() == 1 && is_float(call.input(0));
    const Sources sources =
        is_one_channel ? Sources(first.unsqueeze(1)) : sources_of(call, epilogue, std::max<int64_t>(first.dim(), 2));
    require(sources.shape[1] == scale.numel(), "the input has {} channels, not {}", sources.shape[1], scale.numel());
    const Tensor y = channel_affine(sources, floats(mean), scale, epilogue.steps());
    call.set(0, is_one_channel ? y.squeeze(1) : y);
  };
}

}  // namespace

void add_fused_convolutions(Registry& ops) {
  for (const char* name : {"Conv", "ConvTranspose"}) add_fused(ops, name, convolve);
  add_fused(ops, "SeparableConv", convolve_chain);
  add_fused(ops, "ChannelAffine", scale_channels);
}

}  // namespace rushlight::fast
