#include "kernels/onednn/onednn.h"

#include <oneapi/dnnl/dnnl.hpp>

#include "kernels/common.h"
#include "rushlight/shape_cache.h"

namespace rushlight::kernels::onednn {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& engine() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

Layout layout_of(const Tensor& x) {
  return {x.sizes().vec(),
          x.scalar_type() == at::kBFloat16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32,
          x.strides().vec()};
}

Layout channels_last_layout(const Tensor& x) {
  static constexpr std::array kTags{Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {x.sizes().vec(), dnnl::memory::data_type::f32, kTags[static_cast<size_t>(x.dim() - 3)]};
}

// With scratch memory of its own, one primitive can run on many threads at once.
dnnl::primitive_attr attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

}  // namespace

// A primitive for each input shape. Those that want the same layout share the packed weights.
class Primitives {
 public:
  explicit Primitives(Tensor weights) : weights_(std::move(weights)) {}

  const Tensor& weights() const { return weights_; }

  // `describe(layout of the weights)` gives the primitive's description, which is empty if there is none.
  template <class Describe>
  bool run(const Tensor& x, const Tensor& y, const Describe& describe) {
    ShapeKey key;
    key.add(x.sizes());
    key.add(at::get_num_threads());
    const auto make = [&] {
      const dnnl::primitive_desc description =
          describe(Layout(weights_.sizes().vec(), layout_of(weights_).get_data_type(), Tag::any));
      return description ? Entry{description, dnnl::primitive(description), packed(description.weights_desc())}
                         : Entry{};
    };
    // An estimate: oneDNN does not say how large its code is.
    static constexpr size_t kBytesOfAPrimitive = size_t{256} << 10;
    const auto entry = entries_.get(key, make, [](const Entry&) { return kBytesOfAPrimitive; });
    if (!entry->primitive) return false;
    const dnnl::primitive_desc& description = entry->description;
    const Tensor scratch = allocate({static_cast<int64_t>(description.scratchpad_desc().get_size())}, at::kByte);
    dnnl::stream stream(engine());
    entry->primitive.execute(stream,
                             {{DNNL_ARG_SRC, {description.src_desc(), engine(), x.data_ptr()}},
                              {DNNL_ARG_WEIGHTS, entry->weights},
                              {DNNL_ARG_DST, {description.dst_desc(), engine(), y.data_ptr()}},
                              {DNNL_ARG_SCRATCHPAD, {description.scratchpad_desc(), engine(), scratch.data_ptr()}}});
    stream.wait();
    return true;
  }

 private:
  struct Entry {
    dnnl::primitive_desc description;
    dnnl::primitive primitive;
    dnnl::memory weights;
  };

  dnnl::memory packed(const Layout& layout) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [memory, storage] : packed_) {
      if (memory.get_desc() == layout) return memory;
    }
    const Tensor storage = allocate({static_cast<int64_t>(layout.get_size())}, at::kByte);
    dnnl::memory source(layout_of(weights_), engine(), weights_.data_ptr());
    dnnl::memory result(layout, engine(), storage.data_ptr());
    dnnl::stream stream(engine());
    dnnl::reorder(source, result).execute(stream, source, result);
    stream.wait();
    return packed_.emplace_back(result, storage).first;
  }

  Tensor weights_;
  ShapeCache<Entry> entries_;
  std::mutex mutex_;
  std::vector<std::pair<dnnl::memory, Tensor>> packed_;
};

bool has_bfloat16() {
  const auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

BFloat16Product::BFloat16Product(const Tensor& matrix)
    : primitives_(std::make_shared<Primitives>(matrix.to(at::kBFloat16).contiguous())) {}

void BFloat16Product::operator()(const Tensor& x, const Tensor& y, const simd::Epilogue& epilogue) const {
  const Tensor& weights = primitives_->weights();
  const Tensor given = x.view({-1, weights.size(0)});
  const Tensor rows = allocate(given.sizes(), at::kBFloat16).copy_(given);
  const Tensor result = y.view({-1, weights.size(1)});
  primitives_->run(rows, result, [&](const Layout& packed) {
    return dnnl::matmul::primitive_desc(engine(), layout_of(rows), packed, layout_of(result), attributes());
  });
  finish_rows(y, weights.size(1), epilogue);
}

// oneDNN's weights are [groups, outputs, inputs, ...] in both directions.
Convolution::Convolution(const Tensor& weights, int64_t groups, bool transposed) : transposed_(transposed) {
  Tensor grouped = weights.unflatten(0, {groups, weights.size(0) / groups});
  if (transposed) grouped = grouped.transpose(1, 2);
  primitives_ = std::make_shared<Primitives>((groups == 1 ? grouped[0] : grouped).contiguous());
}

bool Convolution::operator()(const Tensor& x, const Tensor& y, const Geometry& g) const {
  return primitives_->run(x, y, [&](const Layout& packed) -> dnnl::primitive_desc {
    constexpr auto kInference = dnnl::prop_kind::forward_inference;
    Ints gaps;
    Ints pads_end = g.pads_end;
    for (size_t i = 0; i < g.axes(); ++i) {
      gaps.push_back(g.dilations[i] - 1);
      if (transposed_) pads_end[i] = (g.input[i] - 1) * g.strides[i] + g.extent(i) - g.pads_begin[i] - g.output[i];
    }
    if (transposed_) {
      return dnnl::deconvolution_forward::primitive_desc(engine(), kInference, dnnl::algorithm::deconvolution_direct,
                                                         channels_last_layout(x), packed, channels_last_layout(y),
                                                         g.strides, gaps, g.pads_begin, pads_end, attributes(), true);
    }
    return dnnl::convolution_forward::primitive_desc(engine(), kInference, dnnl::algorithm::convolution_direct,
                                                     channels_last_layout(x), packed, channels_last_layout(y),
                                                     g.strides, gaps, g.pads_begin, pads_end, attributes(), true);
  });
}

}  // namespace rushlight::kernels::onednn
