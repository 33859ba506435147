// com.microsoft: weights that are quantized block by block to a few bits.
#include "ops/microsoft/blockwise.h"

#include "ops/families.h"
#include "ops/linear_algebra.h"
#include "ops/microsoft/expansion.h"
#include "ops/quantization.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

int64_t bits_of(const Node& node) {
  const auto bits = node.attr<int64_t>("bits", 4);
  require(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8");
  return bits;
}

Kernel matmul_nbits(const Node& node) {
  return [matrix = BlockwiseMatrix(node)](const Tensor& a, const Tensor& b, const Tensor& scales,
                                          const OptionalTensor& zero_points, const OptionalTensor& groups,
                                          const OptionalTensor& bias) {
    const Tensor block_of =
        groups ? wrap_indices(groups->narrow(0, 0, matrix.depth), matrix.blocks)
               : at::arange(matrix.depth, a.options().dtype(at::kLong)).floor_divide(matrix.block_size);
    const Tensor codes = unpack(matrix.codes(b), matrix.bits).narrow(1, 0, matrix.depth);
    const Tensor weights =
        centre(codes, matrix.zero_points(zero_points, a.device()).index_select(1, block_of), a.scalar_type()) *
        matrix.scales(scales).index_select(1, block_of);
    const Tensor y = ops::matmul(a, weights.t());
    return bias ? y + *bias : y;
  };
}

// The four-bit formats of bitsandbytes: each code picks one of 16 levels, which a block's largest magnitude scales.
Kernel matmul_bnb4(const Node& node) {
  static const Doubles kFloat4{0, 1.0 / 192, 2.0 / 3, 1, 1.0 / 3, 0.5, 1.0 / 6, 0.25};
  static const Doubles kNormalQuantiles{
      -1,        -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.0795803, 0.1609302,  0.2461123,   0.33791524,  0.44070983,  0.562617,    0.72295684,  1};
  const Tensor levels = node.flag("quant_type") ? double_tensor(kNormalQuantiles)
                                                : at::cat({double_tensor(kFloat4), -double_tensor(kFloat4)});
  const Ints shape{node.attr<int64_t>("N"), node.attr<int64_t>("K")};
  return
      [=, count = element_count(shape), block_size = node.attr<int64_t>("block_size"),
       transposes = node.attr<int64_t>("transB", 1) != 0](const Tensor& a, const Tensor& b, const Tensor& magnitudes) {
        const Tensor codes =
            unpack(b.reshape({-1, 1}), 4).flip(1).flatten().narrow(0, 0, count);  // The high half comes first.
        const Tensor values = upload(levels, a.options()).take(codes.to(at::kLong));
        const Tensor weights = (values * spread_parameter(magnitudes, values, 0, block_size)).view(shape);
        return ops::matmul(a, transposes ? weights.t() : weights);
      };
}

// Only what is gathered is unpacked.
Kernel gather_block_quantized(const Node& node) {
  return [bits = bits_of(node), block_size = node.attr<int64_t>("block_size", 128),
          gather_axis = node.attr<int64_t>("gather_axis", 0), quantize_axis = node.attr<int64_t>("quantize_axis", 1)](
             const Tensor& data, const Tensor& indices, const Tensor& scales, const OptionalTensor& zero_points) {
    const int64_t axis = normalize_axis(gather_axis, data.dim());
    const int64_t blocked = normalize_axis(quantize_axis, data.dim());
    const int64_t block = block_size > 0 ? block_size : INT32_MAX;
    const Tensor rows = wrap_indices(indices.flatten(), data.size(axis));
    const at::ScalarType working = at::promote_types(scales.scalar_type(), at::kFloat);
    const auto gather = [&](const Tensor& x, const Tensor& which) {
      const auto select = [&](const Tensor& bytes) {
        return bytes.index_select(axis, bytes.size(axis) == 1 ? at::zeros_like(which) : which);
      };
      return convert(unpack(carried(Carry::kBits, x, select).tensor(), bits), working);
    };
    const Tensor codes = gather(data, rows);
    const auto spread = [&](const Tensor& parameter) {
      if (axis == blocked) return gather(parameter, rows.floor_divide(block));
      return gather(parameter, rows)
          .index_select(blocked, at::arange(codes.size(blocked), rows.options()).floor_divide(block));
    };
    const int64_t middle = data.scalar_type() == at::kByte ? int64_t{1} << (bits - 1) : 0;
    const Tensor y = (zero_points ? codes - spread(*zero_points) : codes - middle) * spread(scales);
    Ints shape = y.sizes().vec();
    shape.insert(shape.erase(shape.begin() + axis), indices.sizes().begin(), indices.sizes().end());
    return y.reshape(shape).to(scales.scalar_type());
  };
}

}  // namespace

Tensor microsoft::unpack(const Tensor& bytes, int64_t bits) {
  if (bytes.scalar_type() != at::kByte) return bytes;
  return bytes.unsqueeze(-1)
      .bitwise_right_shift(at::arange(0, 8, bits, bytes.options()))
      .bitwise_and((1 << bits) - 1)
      .flatten(-2);
}

BlockwiseMatrix::BlockwiseMatrix(const Node& node)
    : depth(node.attr<int64_t>("K")),
      columns(node.attr<int64_t>("N")),
      bits(bits_of(node)),
      block_size(node.attr<int64_t>("block_size")),
      blocks(0) {
  require(depth > 0 && depth < INT32_MAX && columns > 0 && columns < INT32_MAX, "K and N are out of range");
  require(block_size >= 16 && block_size < INT32_MAX && block_size % 16 == 0, "block_size must be a multiple of 16");
  require(!node.flag("weight_prepacked"), "weights that are packed for a particular GPU are not supported");
  blocks = ceil_div(depth, block_size);
}

Tensor BlockwiseMatrix::codes(const Tensor& packed) const {
  const int64_t bytes = blocks * block_size * bits / 8;
  require(packed.scalar_type() == at::kByte && packed.numel() == columns * bytes,
          "B must be {} bytes for each of {} columns", bytes, columns);
  return packed.reshape({columns, bytes});
}

Tensor BlockwiseMatrix::scales(const Tensor& given) const {
  require(given.numel() == columns * blocks, "there must be {} scales or zero points for each of {} columns", blocks,
          columns);
  return given.reshape({columns, blocks});
}

Tensor BlockwiseMatrix::zero_points(const OptionalTensor& given, at::Device device) const {
  if (!given) return at::full({columns, blocks}, 1 << (bits - 1), at::device(device).dtype(at::kFloat));
  return scales(given->scalar_type() == at::kByte ? unpack(given->reshape({columns, -1}), bits).slice(1, 0, blocks)
                                                  : *given);
}

void add_microsoft_blockwise_ops(Registry& ops) {
  add_kernel(ops, kDomain + "GatherBlockQuantized", gather_block_quantized, 2);
  add_kernel(ops, kDomain + "MatMulBnb4", matmul_bnb4).carry(Carry::kHalfAsFloat);
  add_kernel(ops, kDomain + "MatMulNBits", matmul_nbits).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
