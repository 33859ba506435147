// Operators that read or write the elements that indices name.
#include <algorithm>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"
#include "rushlight/files.h"

namespace rushlight::ops {
namespace {

Tensor slice_axis(const Tensor& x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  require(step != 0, "a step is zero");
  const int64_t size = x.size(axis);
  if (size == 0) return x;
  if (start < 0) start += size;
  if (end < 0) end += size;
  step = std::clamp(step, -size, size);
  if (step > 0) return x.slice(axis, std::clamp<int64_t>(start, 0, size), std::clamp<int64_t>(end, 0, size), step);
  const int64_t first = std::clamp<int64_t>(start, 0, size - 1);
  const int64_t count = ceil_div(first - std::clamp<int64_t>(end, -1, size - 1), -step);
  return count <= 0 ? x.narrow(axis, 0, 0) : x.slice(axis, first + (count - 1) * step, first + 1, -step).flip(axis);
}

Tensor slice(const Tensor& x, const Ints& starts, const Ints& ends, const std::optional<Ints>& axes,
             const std::optional<Ints>& steps) {
  const Ints sliced = normalize_axes(axes && !axes->empty() ? *axes : axis_range(0, std::ssize(starts)), x.dim());
  const bool has_steps = steps && !steps->empty();
  require(
      ends.size() == starts.size() && sliced.size() == starts.size() && (!has_steps || steps->size() == starts.size()),
      "starts, ends, axes and steps must have the same length");
  Tensor result = x;
  for (size_t i = 0; i < starts.size(); ++i)
    result = slice_axis(result, sliced[i], starts[i], ends[i], has_steps ? (*steps)[i] : 1);
  return result;
}

Kernel slice_1(const Node& node) {
  return [starts = node.attr<Ints>("starts"), ends = node.attr<Ints>("ends"),
          axes = node.optional_attr<Ints>("axes")](const Tensor& x) { return slice(x, starts, ends, axes, {}); };
}

Kernel gather(const Node& node) {
  return [axis = node.attr<int64_t>("axis")](const Tensor& x, const Tensor& indices) {
    const int64_t position = normalize_axis(axis, x.dim());
    const Tensor wrapped = wrap_indices(indices, x.size(position));
    // A table that is mapped from its file may be unaligned, and so must not be passed on as a view.
    const bool is_aligned = reinterpret_cast<uintptr_t>(x.const_data_ptr()) % x.itemsize() == 0;
    if (wrapped.dim() == 0 && wrapped.is_cpu() && is_aligned) return x.select(position, to_int(wrapped));
    Ints shape = x.sizes().vec();
    shape.insert(shape.erase(shape.begin() + position), indices.sizes().begin(), indices.sizes().end());
    if (const Tensor rows = position == 0 ? read_rows_from_file(x, wrapped) : Tensor{}; rows.defined())
      return rows.view(shape);
    return x.index_select(position, upload(wrapped.view({-1}), x.device())).reshape(shape);
  };
}

Kernel gather_elements(const Node& node) {
  return [axis = node.attr<int64_t>("axis")](const Tensor& x, const Tensor& indices) {
    require(indices.dim() == x.dim(), "the indices must have the rank of the data");
    return x.gather(axis, wrap_indices(indices, x.size(normalize_axis(axis, x.dim()))));
  };
}

// GatherND and ScatterND see the data as rows, of which each tuple of indices names one.
struct Rows {
  Tensor data;
  Tensor index;
  Ints selected_shape;

  Rows(const Tensor& x, const Tensor& indices, int64_t batch_axes) {
    require(indices.dim() > batch_axes && batch_axes >= 0 && batch_axes + indices.size(-1) <= x.dim(),
            "the indices do not fit the rank of the data");
    const int64_t indexed_axes = batch_axes + indices.size(-1);
    selected_shape = indices.sizes().slice(0, indices.sizes().size() - 1).vec();
    index = at::zeros(selected_shape, indices.options().dtype(at::kLong));
    for (int64_t axis = 0; axis < indexed_axes; ++axis) {
      require(axis >= batch_axes || indices.size(axis) == x.size(axis), "batch axis {} differs between the inputs",
              axis);
      index = index * x.size(axis) + (axis < batch_axes
                                          ? along_axis(at::arange(x.size(axis), index.options()), axis, index.dim())
                                          : wrap_indices(indices.select(-1, axis - batch_axes), x.size(axis)));
    }
    index = index.reshape({-1});
    data = flatten_at(x, indexed_axes);
    selected_shape.insert(selected_shape.end(), x.sizes().begin() + indexed_axes, x.sizes().end());
  }
};

Kernel gather_nd(const Node& node) {
  return [batch_axes = node.attr<int64_t>("batch_dims", 0)](const Tensor& x, const Tensor& indices) {
    const Rows rows(x, indices, batch_axes);
    return rows.data.index_select(0, rows.index).reshape(rows.selected_shape);
  };
}

// Each element becomes the mean of itself and its updates, rounded down if it is an integer.
Tensor scatter_mean(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& updates) {
  const at::TensorOptions counting = index.options();
  const Tensor counts = at::ones(x.sizes(), counting).scatter_add_(axis, index, at::ones(index.sizes(), counting));
  const at::ScalarType wide = is_integer(x.scalar_type()) ? at::kLong : at::kDouble;
  const auto total = [&](const auto& term) {
    return term(x.to(wide), counts).scatter_add(axis, index, term(updates.to(wide), counts.gather(axis, index)));
  };
  // Dividing first keeps a sum from overflowing. For integers, the remainders are summed apart.
  if (wide == at::kLong) {
    const Tensor quotients = total([](const Tensor& value, const Tensor& count) { return value.floor_divide(count); });
    const Tensor rests = total([](const Tensor& value, const Tensor& count) { return value.remainder(count); });
    return (quotients + rests.floor_divide(counts)).to(x.scalar_type());
  }
  const Tensor sums = x.to(wide).scatter_add(axis, index, updates.to(wide));
  const Tensor shares = total([](const Tensor& value, const Tensor& count) { return value / count; });
  return convert(at::where(sums.isfinite(), sums / counts, shares), x.scalar_type());
}

// How a scatter combines an update with what is there.
class Reduction {
 public:
  explicit Reduction(const Node& node) {
    if (node.attributes.contains("reduction"))
      kind_ = static_cast<Kind>(node.choice("reduction", {"none", "add", "mul", "max", "min", "mean"}));
  }

  Tensor scatter(const Tensor& x, int64_t axis, const Tensor& index, const Tensor& updates) const {
    static constexpr std::array kAtenNames{"", "sum", "prod", "amax", "amin"};
    if (kind_ == kNone) return x.scatter(axis, index, updates);
    if (kind_ == kMean) return scatter_mean(x, axis, index, updates);
    return x.scatter_reduce(axis, index, updates, kAtenNames[kind_]);
  }

  // Gives a kernel that calls `scatter` its values in a type that ATen can combine.
  Kernel carrying(Kernel kernel, const Node& node) const {
    if (kind_ == kNone) return with_carrier(std::move(kernel), node, Carry::kBits, 0);
    if (kind_ != kMean)
      return with_carrier(std::move(kernel), node, (kind_ >= kMax ? Carry::kOrder : Carry::kBits) | Carry::kHalfAsFloat,
                          0);
    // Keeping the order shifts all numbers alike, and so their mean.
    return [carried = with_carrier(std::move(kernel), node, Carry::kOrder, 0)](Call& call) {
      const Value& x = call.input(0);
      require(x.is_tensor() && (is_real(x.tensor().scalar_type()) || is_integer(x.tensor().scalar_type())),
              "there is no mean of {} values", name_of(x.element_type()));
      carried(call);
    };
  }

 private:
  enum Kind : uint8_t { kNone, kAdd, kMul, kMax, kMin, kMean };
  Kind kind_ = kNone;
};

Kernel scatter_elements(const Node& node) {
  const Reduction reduction(node);
  const auto kernel = [reduction, axis = node.attr<int64_t>("axis")](const Tensor& x, const Tensor& indices,
                                                                     const Tensor& updates) {
    require(indices.dim() == x.dim() && indices.sizes() == updates.sizes(),
            "indices and updates need one shape, of the data's rank");
    return reduction.scatter(x, axis, wrap_indices(indices, x.size(normalize_axis(axis, x.dim()))), updates);
  };
  return reduction.carrying(kernel, node);
}

Kernel scatter_nd(const Node& node) {
  const Reduction reduction(node);
  const auto kernel = [reduction](const Tensor& x, const Tensor& indices, const Tensor& updates) {
    const Rows rows(x, indices, 0);
    if (updates.sizes() != rows.selected_shape) fail("updates must have the shape {}", describe(rows.selected_shape));
    const Tensor update_rows = updates.reshape({rows.index.numel(), rows.data.size(1)});
    return reduction.scatter(rows.data, 0, rows.index.unsqueeze(1).expand_as(update_rows), update_rows)
        .reshape(x.sizes());
  };
  return reduction.carrying(kernel, node);
}

Kernel tensor_scatter(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), circular = node.choice("mode", {"linear", "circular"}) == 1](
             const Tensor& cache, const Tensor& update, const OptionalTensor& offsets) {
    const int64_t position = normalize_axis(axis, cache.dim());
    require(position != 0 && update.dim() == cache.dim(), "axis cannot be the batch axis, and the ranks must agree");
    Tensor index =
        along_axis(at::arange(update.size(position), cache.options().dtype(at::kLong)), position, cache.dim());
    if (offsets) index = index + along_axis(*offsets, 0, cache.dim());
    if (circular) index = index.remainder(std::max<int64_t>(cache.size(position), 1));
    index = clamp_or_fail(index, 0, cache.size(position) - 1, "the update does not fit in the cache");
    return cache.scatter(position, index.expand_as(update), update);
  };
}

Kernel reverse_sequence(const Node& node) {
  const auto batch_axis = node.attr<int64_t>("batch_axis");
  const auto time_axis = node.attr<int64_t>("time_axis");
  require(std::minmax({batch_axis, time_axis}) == std::pair<int64_t, int64_t>(0, 1),
          "batch_axis and time_axis must be 0 and 1");
  return [=](const Tensor& x, const Ints& lengths) {
    require(x.dim() >= 2 && std::ssize(lengths) == x.size(batch_axis),
            "sequence_lens needs one length for each batch item");
    for (const int64_t length : lengths)
      require(length >= 0 && length <= x.size(time_axis), "length {} is out of range", length);
    const Tensor ends = along_axis(upload(int_tensor(lengths), x.device()), batch_axis, x.dim());
    const Tensor time = along_axis(at::arange(x.size(time_axis), ends.options()), time_axis, x.dim());
    return x.gather(time_axis, at::where(time < ends, ends - 1 - time, time).expand_as(x));
  };
}

}  // namespace

void add_indexing_ops(Registry& ops) {
  ops.add("Gather", 1, gather).carry(Carry::kBits);
  ops.add("GatherElements", 11, gather_elements).carry(Carry::kBits);
  ops.add("GatherND", 11, gather_nd).carry(Carry::kBits);
  ops.add("ReverseSequence", 10, reverse_sequence).carry(Carry::kBits);
  ops.add("Scatter", 9, scatter_elements);
  ops.add("ScatterElements", 11, scatter_elements);
  ops.add("ScatterND", 11, scatter_nd);
  ops.add("Slice", 1, slice_1).carry(Carry::kBits);
  ops.add("Slice", 10, slice).carry(Carry::kBits);
  ops.add("TensorScatter", 24, tensor_scatter).carry(Carry::kBits);
  // Slice's experimental forerunner.
  ops.add("DynamicSlice", 1, Kernel(slice));
}

}  // namespace rushlight::ops
