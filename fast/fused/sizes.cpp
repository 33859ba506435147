// A list of sizes that are taken from other shapes.
#include "fast/fused/operators.h"

namespace rushlight::fast {
namespace {

// Each element is inputs[source][index] * factor + offset, or the offset alone if its source is -1.
Kernel list_sizes(const Node& node) {
  return [sources = node.attr<Ints>("sources"), indices = node.attr<Ints>("indices"),
          factors = node.attr<Ints>("factors"), offsets = node.attr<Ints>("offsets")](Call& call) {
    at::DimVector sizes;
    for (const auto [source, index, factor, offset] : std::views::zip(sources, indices, factors, offsets)) {
      uint64_t size = 0;  // It wraps round, as Mul and Add do.
      if (source >= 0) {
        const Tensor& shape = call.input(static_cast<size_t>(source)).tensor();
        require(shape.is_cpu() && shape.is_contiguous() && index >= 0 && index < shape.numel(),
                "an input is not the expected shape");
        size = static_cast<uint64_t>(shape.const_data_ptr<int64_t>()[index]);
      }
      sizes.push_back(static_cast<int64_t>(size * static_cast<uint64_t>(factor) + static_cast<uint64_t>(offset)));
    }
    call.set(0, int_tensor(sizes));
  };
}

}  // namespace

void add_fused_sizes(Registry& ops) {
  add_fused(ops, "Sizes", list_sizes).runs_on(Placement::kAnywhere).output_type =
      [](const Node&, size_t, const GraphView&) { return ElementType::kInt64; };
}

}  // namespace rushlight::fast
