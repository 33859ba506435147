// rushlight:BlockwiseLinear: MatMulNBits on weights that stay in their few bits. A block of a panel at a time
// is expanded, and multiplied while it is in the first-level cache.
#include "ops/microsoft/blockwise.h"

#include "ops/fast/epilogue.h"
#include "ops/fast/product.h"

namespace rushlight::ops::fast {
namespace {

using microsoft::BlockwiseMatrix;

std::optional<Patch> lower_matmul_nbits(const Node& node, const GraphView& graph) {
  const auto optional = [&](size_t index) {
    return node.has_input(index) ? graph.constant_tensor(node.inputs[index]) : nullptr;
  };
  for (size_t i = 1; i < node.inputs.size(); ++i) {
    if (node.has_input(i) && !optional(i)) return std::nullopt;
  }
  if (!optional(1) || !optional(2) || optional(2)->scalar_type() != at::kFloat || optional(4)) return std::nullopt;
  const BlockwiseMatrix matrix(node);
  Node linear = fused_node("BlockwiseLinear", node, {node.inputs[0]}, node.attributes);
  linear.attributes["weights"] = tensor_attribute(matrix.codes(*optional(1)).contiguous().view(at::kFloat).t());
  linear.attributes["scales"] = tensor_attribute(matrix.scales(*optional(2)).t());
  const Tensor zero_points = matrix.zero_points(optional(3) ? OptionalTensor(*optional(3)) : std::nullopt);
  linear.attributes["zero_points"] = tensor_attribute(zero_points.to(at::kFloat).t());
  if (optional(5)) linear.attributes["bias"] = tensor_attribute(optional(5)->to(at::kFloat).expand({matrix.columns}));
  return Patch::replace_with(std::move(linear));
}

class BlockwiseLinear {
 public:
  explicit BlockwiseLinear(const Node& node)
      : matrix_(node),
        codes_(tensor_attr(node, "weights")),
        scales_(tensor_attr(node, "scales")),
        zero_points_(tensor_attr(node, "zero_points")),
        epilogue_(node) {}

  void operator()(Call& call) const {
    const Tensor x = dense(call.input(0).tensor());
    require(x.scalar_type() == at::kFloat && x.dim() > 0 && x.size(-1) == matrix_.depth,
            "A must be float, with {} columns", matrix_.depth);
    at::DimVector shape(x.sizes());
    shape.back() = matrix_.columns;
    const Tensor y = allocate(shape);
    const int64_t rows = x.numel() / matrix_.depth;
    const int64_t width = simd::products().panel_width;
    const std::array<const Panels*, 3> parts{&codes_.panels(), &scales_.panels(), &zero_points_.panels()};
    call.set(0, epilogue_.apply(call, y, [&](const simd::Epilogue& steps) {
      parallel_ranges(ceil_div(matrix_.columns, width), (rows + 4) * matrix_.depth * width / 8,
                      [&](int64_t begin, int64_t end) {
                        const Tensor scratch = allocate({std::max(kDepthAtOnce, matrix_.block_size), width});
                        for (int64_t panel = begin; panel < end; ++panel)
                          multiply_panel(floats(x), rows, parts, panel * width, scratch.data_ptr<float>(),
                                         y.data_ptr<float>(), steps);
                      });
    }));
  }

 private:
  static constexpr int64_t kDepthAtOnce = 128;

  void multiply_panel(const float* x, int64_t rows, const std::array<const Panels*, 3>& parts, int64_t column,
                      float* scratch, float* y, const simd::Epilogue& steps) const {
    const int64_t columns = std::min(simd::products().panel_width, matrix_.columns - column);
    const int64_t width = packed_size(1, columns);
    const auto row_of = [&](size_t part, int64_t row) {
      return reinterpret_cast<const float*>(parts[part]->panel_at(column)) + row * width;
    };
    const int64_t words = matrix_.block_size * matrix_.bits / 32;
    const int64_t together = std::max<int64_t>(kDepthAtOnce / matrix_.block_size, 1);
    for (int64_t first = 0; first < matrix_.blocks; first += together) {
      const int64_t last = std::min(first + together, matrix_.blocks);
      for (int64_t block = first; block < last; ++block) {
        simd::rows().expand_codes(scratch + (block - first) * matrix_.block_size * width, row_of(0, block * words),
                                  words, width, static_cast<int>(matrix_.bits), row_of(1, block), row_of(2, block));
      }
      const int64_t k = first * matrix_.block_size;
      simd::products().multiply_floats({.rows = rows,
                                        .columns = columns,
                                        .a = reinterpret_cast<const char*>(x + k),
                                        .a_stride = matrix_.depth * 4,
                                        .segments = Rows::kWhole,
                                        .depth = std::min(last * matrix_.block_size, matrix_.depth) - k,
                                        .b = reinterpret_cast<const char*>(scratch),
                                        .b_stride = width * 4,
                                        .c = y + column,
                                        .c_stride = matrix_.columns,
                                        .is_first = first == 0,
                                        .is_last = last == matrix_.blocks,
                                        .epilogue = steps.at(column, column)});
    }
  }

  BlockwiseMatrix matrix_;
  Weights codes_;  // As words.
  Weights scales_;
  Weights zero_points_;
  Epilogue epilogue_;
};

}  // namespace

void add_blockwise(Registry& ops) {
  add_fused(ops, "BlockwiseLinear", [](const Node& node) -> Kernel { return BlockwiseLinear(node); });
  add_cpu_rule(ops, {"lower_matmul_nbits", Stage::kLower, {"com.microsoft:MatMulNBits"}, lower_matmul_nbits});
}

}  // namespace rushlight::ops::fast
