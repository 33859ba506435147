// com.microsoft: rotary position embeddings.
#include "ops/attention.h"
#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

struct Rotation {
  explicit Rotation(const Node& node)
      : interleaved(node.flag("interleaved")),
        heads(node.attr<int64_t>("num_heads", 0)),
        rotated(node.attr<int64_t>("rotary_embedding_dim", 0)) {
    refuse(node, {"is_packed_batching"});
  }

  Tensor with_heads(const Tensor& x, const Tensor& cos) const {
    require((x.dim() == 3 || x.dim() == 4) && cos.dim() == 2 && cos.size(1) > 0,
            "the input must have rank 3 or 4, and the caches rank 2");
    return x.dim() == 4 ? x : split_heads(x, heads > 0 ? heads : x.size(2) / (2 * cos.size(1)));
  }
  Tensor used_columns(const Tensor& cache) const { return rotated > 0 ? cache.narrow(1, 0, rotated / 2) : cache; }

  bool interleaved;
  int64_t heads;
  int64_t rotated;
};

Kernel rotary_embedding(const Node& node) {
  return [how = Rotation(node)](const Tensor& x, const Tensor& ids, const Tensor& cos, const Tensor& sin) {
    const Tensor split = how.with_heads(x, cos);
    // A single id is the position of the first token.
    const Tensor rows = ids.dim() == 2 ? ids : (ids.reshape({1, 1}) + positions(split.size(2), x));
    const Tensor y = rotate_by_position(split, how.used_columns(cos), how.used_columns(sin), rows, how.interleaved);
    return x.dim() == 4 ? y : merge_heads(y);
  };
}

// For each pair of features, whether it turns with time (0), height (1) or width (2).
Tensor streams_of_pairs(const Node& node) {
  const auto sections = node.attr<Ints>("mrope_section");
  const auto layout = node.attr<int64_t>("mrope_layout", 0);
  require(sections.size() == 3 && std::ranges::min(sections) >= 0 && std::ranges::max(sections) < INT16_MAX,
          "mrope_section must hold three sizes");
  require(layout == 0 || layout == 1, "mrope_layout must be 0 or 1");
  Ints streams;
  for (size_t stream = 0; stream < 3; ++stream)
    streams.insert(streams.end(), static_cast<size_t>(sections[stream]), static_cast<int64_t>(stream));
  // The three take turns until a section is used up, and time fills in for it.
  for (size_t pair = 0; layout == 1 && pair < streams.size(); ++pair)
    streams[pair] = std::cmp_less(pair / 3, sections[pair % 3]) ? static_cast<int64_t>(pair % 3) : 0;
  return int_tensor(streams);
}

Kernel multimodal_rotary_embedding(const Node& node) {
  return [how = Rotation(node), streams = streams_of_pairs(node), scale = node.attr("scale", 1.0F)](
             const Tensor& x, const Tensor& ids, const Tensor& cos, const Tensor& sin) {
    const Tensor split = how.with_heads(x, cos);
    require(ids.sizes() == at::IntArrayRef({3, split.size(0), split.size(2)}),
            "position_ids must be [3, batch, length]");
    require(how.used_columns(cos).size(1) == streams.numel(),
            "mrope_section must add up to the pairs that are rotated");
    const Tensor rows =
        wrap_indices(ids, cos.size(0)).permute({1, 2, 0}).index_select(2, upload(streams, ids.device()));
    const auto angles = [&](const Tensor& cache) {
      require(cache.sizes() == cos.sizes(), "the two caches must have one shape");
      return how.used_columns(cache).gather(0, rows.flatten(0, 1)).view(rows.sizes()).unsqueeze(1) * scale;
    };
    const Tensor y = rotate(split, angles(cos), angles(sin), how.interleaved);
    return x.dim() == 4 ? y : merge_heads(y);
  };
}

}  // namespace

void add_microsoft_rotary_ops(Registry& ops) {
  add_kernel(ops, kDomain + "MRotaryEmbedding", multimodal_rotary_embedding).carry(Carry::kHalfAsFloat);
  add_kernel(ops, kDomain + "RotaryEmbedding", rotary_embedding).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
