// com.microsoft: what skl2onnx and older versions of PyTorch export for want of a standard operator.
#include <bit>
#include <cstring>

#include "ops/families.h"
#include "ops/microsoft/expansion.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

void grid_sample(Expansion& x) {
  Attributes attributes = x.attributes({"align_corners", "padding_mode"});
  const auto mode = x.node.attr<std::string>("mode", "bilinear");
  attributes["mode"] = {mode.starts_with("bi") ? mode.substr(2) : mode};
  x.output(0, x("GridSample", {x.input(0), x.input(1)}, std::move(attributes)));
}

void trilu(Expansion& x) { x.output(0, x("Trilu", {x.input(0), x.input(1)}, x.attributes({"upper"}))); }

// A singular matrix gives infinities or NaN, as a division by zero does.
Tensor inverse(const Tensor& x) { return std::get<0>(at::linalg_inv_ex(x)); }

Kernel distances(const Node& node) {
  const auto metric = node.attr<std::string>("metric", "sqeuclidean");
  require(metric == "euclidean" || metric == "sqeuclidean", "the metric '{}' is not supported", metric);
  return [is_squared = metric == "sqeuclidean"](const Tensor& a, const Tensor& b) {
    require(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(1), "A and B must be matrices with as many columns");
    // A matrix product would be faster, but its cancellation would rank close neighbours wrongly.
    constexpr int64_t kByDifferences = 2;
    const Tensor y = at::cdist(a.to(at::kDouble), b.to(at::kDouble), 2, kByDifferences);
    return (is_squared ? y.square() : y).to(a.scalar_type());
  };
}

// Austin Appleby's MurmurHash3, in its 32-bit form. The numbers are the algorithm's own.
uint32_t murmur_hash(std::string_view bytes, uint32_t seed) {
  uint32_t hash = seed;
  for (size_t first = 0; first < bytes.size(); first += 4) {
    const size_t count = std::min<size_t>(4, bytes.size() - first);
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + first, count);
    hash ^= std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593;
    if (count == 4) hash = std::rotl(hash, 13) * 5 + 0xe6546b64;
  }
  hash ^= static_cast<uint32_t>(bytes.size());
  hash = (hash ^ (hash >> 16)) * 0x85ebca6b;
  hash = (hash ^ (hash >> 13)) * 0xc2b2ae35;
  return hash ^ (hash >> 16);
}

ElementType hash_type(const Node& node) {
  return node.attr<int64_t>("positive", 1) == 1 ? ElementType::kUInt32 : ElementType::kInt32;
}

Kernel murmur_hashes(const Node& node) {
  return
      [dtype = dtype_of(hash_type(node)), seed = static_cast<uint32_t>(node.attr<int64_t>("seed", 0))](const Value& x) {
        require(x.is_strings() || x.tensor().element_size() == 4 || x.tensor().element_size() == 8,
                "the input must hold strings, or numbers of 32 or 64 bits");
        Tensor y = at::empty(x.shape(), dtype);
        auto* hash = static_cast<uint32_t*>(y.data_ptr());
        if (x.is_strings()) {
          for (const std::string& item : x.strings().items) *hash++ = murmur_hash(item, seed);
          return y;
        }
        const Tensor numbers = x.tensor().contiguous();
        const std::string_view bytes(static_cast<const char*>(numbers.const_data_ptr()), numbers.nbytes());
        for (size_t first = 0; first < bytes.size(); first += numbers.itemsize())
          *hash++ = murmur_hash(bytes.substr(first, numbers.itemsize()), seed);
        return y;
      };
}

}  // namespace

void add_microsoft_exported_ops(Registry& ops) {
  add_expanded(ops, "GridSample", grid_sample);
  add_expanded(ops, "Trilu", trilu);
  add_kernel(ops, kDomain + "CDist", distances);
  add_kernel(ops, kDomain + "Inverse", inverse).carry(Carry::kHalfAsFloat);
  add_kernel(ops, kDomain + "MurmurHash3", murmur_hashes).runs_on(Placement::kHost).output_type =
      [](const Node& node, size_t, const GraphView&) { return hash_type(node); };
}

}  // namespace rushlight::ops
