// Fourier transforms, windows and the mel scale. All are computed in double and rounded once.
#include <cmath>
#include <numbers>

#include "ops/common.h"
#include "ops/families.h"

namespace rushlight::ops {
namespace {

// The last axis holds a real number, or a real and an imaginary part.
Tensor to_signal(const Tensor& x) {
  require(x.dim() >= 2 && (x.size(-1) == 1 || x.size(-1) == 2), "the last axis must have size 1 or 2");
  const Tensor wide = x.to(at::kDouble);
  return x.size(-1) == 1 ? wide.squeeze(-1) : at::complex(wide.select(-1, 0), wide.select(-1, 1));
}

Tensor transform(const Tensor& signal, int64_t axis, int64_t length, bool inverse, bool onesided,
                 at::ScalarType dtype) {
  require(length > 0, "the length of the transform must be positive");
  require(!onesided || signal.is_complex() == inverse, "onesided needs a real input, or a complex one for the inverse");
  if (signal.numel() == 0) {
    Ints shape = signal.sizes().vec();
    shape[static_cast<size_t>(axis)] = onesided && !inverse ? length / 2 + 1 : length;
    shape.push_back(onesided && inverse ? 1 : 2);
    return at::zeros(shape, signal.options().dtype(dtype));
  }
  if (onesided && inverse) return convert(at::fft_irfft(signal, length, axis).unsqueeze(-1), dtype);
  const auto fft = onesided ? at::fft_rfft : (inverse ? at::fft_ifft : at::fft_fft);
  return convert(at::view_as_real(fft(signal, length, axis, std::nullopt).resolve_conj()), dtype);
}

Kernel dft(const Node& node) {
  return
      [fixed_axis = node.attr<int64_t>("axis", -2), inverse = node.flag("inverse"), onesided = node.flag("onesided")](
          const Tensor& x, std::optional<int64_t> length, std::optional<int64_t> given_axis) {
        const Tensor signal = to_signal(x);
        const int64_t axis = normalize_axis(given_axis.value_or(fixed_axis), x.dim());
        require(axis < signal.dim(), "the last axis cannot be transformed");
        const int64_t natural = inverse && onesided ? 2 * (x.size(axis) - 1) : x.size(axis);
        return transform(signal, axis, length.value_or(natural), inverse, onesided, x.scalar_type());
      };
}

Kernel stft(const Node& node) {
  return [onesided = node.flag("onesided")](const Tensor& x, int64_t step, const OptionalTensor& window,
                                            std::optional<int64_t> given_length) {
    // PyTorch's exporter leaves out the last axis of a real signal.
    const Tensor signal = to_signal(x.dim() == 2 ? x.unsqueeze(-1) : x);
    require(signal.dim() == 2 && step > 0, "the signal must be [batch, length, 1 or 2], and frame_step positive");
    const int64_t length = given_length.value_or(window ? window->numel() : signal.size(1));
    require(length > 0 && length <= signal.size(1), "a frame of {} does not fit a signal of {}", length,
            signal.size(1));
    require(!window || window->numel() == length, "the window must have frame_length elements");
    const Tensor frames = signal.unfold(1, length, step);
    return transform(window ? frames * window->to(at::kDouble) : frames, 2, length, false, onesided, x.scalar_type());
  };
}

// a0 - a1 cos(2 pi n / N) + a2 cos(4 pi n / N)
auto cosine_window(double a0, double a1, double a2) {
  return [=](const Node& node) -> Kernel {
    return [=, periodic = node.flag("periodic"), dtype = dtype_attr(node, "output_datatype").value_or(at::kFloat)](
               int64_t size, Context& context) {
      element_count({size});
      const Tensor angle =
          at::arange(size, context.options(at::kDouble)) * (2 * std::numbers::pi) / (periodic ? size : size - 1);
      return convert(a0 - a1 * angle.cos() + a2 * (2 * angle).cos(), dtype);
    };
  };
}

Kernel hamming_window_29(const Node& node) {
  return cosine_window(node.attr<float>("alpha"), node.attr<float>("beta"), 0)(node);
}

Kernel mel_weight_matrix(const Node& node) {
  return [dtype = dtype_attr(node, "output_datatype").value_or(at::kFloat)](
             int64_t bands, int64_t dft_length, int64_t sample_rate, double lowest, double highest, Context& context) {
    require(bands >= 0 && dft_length > 0 && sample_rate > 0, "the sizes and the sample rate must be positive");
    element_count({bands, dft_length / 2 + 1});
    require(lowest >= 0 && highest >= lowest, "the edges must rise from 0 or more");
    const auto mel = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
    const at::TensorOptions options = context.options(at::kDouble);
    const Tensor mels =
        at::arange(bands + 2, options) * ((mel(highest) - mel(lowest)) / static_cast<double>(bands + 2)) + mel(lowest);
    const Tensor edges = (700 * (at::pow(10, mels / 2595) - 1) * (dft_length + 1) / sample_rate).floor();
    const Tensor bin = at::arange(dft_length / 2 + 1, options).unsqueeze(1);
    const Tensor left = edges.narrow(0, 0, bands);
    const Tensor peak = edges.narrow(0, 1, bands);
    const Tensor right = edges.narrow(0, 2, bands);
    const Tensor slopes = at::where(bin < peak, (bin - left) / (peak - left), (right - bin) / (right - peak));
    return convert(at::where(bin == peak, 1, slopes.clamp_min(0)), dtype);
  };
}

}  // namespace

void add_signal_ops(Registry& ops) {
  ops.add("BlackmanWindow", 17, cosine_window(0.42, 0.5, 0.08));
  ops.add("DFT", 17, dft);
  ops.add("HammingWindow", 17, cosine_window(25.0 / 46, 21.0 / 46, 0));
  ops.add("HammingWindow", 29, hamming_window_29);
  ops.add("HannWindow", 17, cosine_window(0.5, 0.5, 0));
  ops.add("MelWeightMatrix", 17, mel_weight_matrix);
  ops.add("STFT", 17, stft);
}

}  // namespace rushlight::ops
