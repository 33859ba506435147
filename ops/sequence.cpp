// Sequences and optionals.
#include "ops/common.h"
#include "ops/families.h"

namespace rushlight::ops {
namespace {

// `slack` is 1 where the position after the last item is valid too.
int64_t position_in(const Sequence& sequence, int64_t position, int64_t slack = 0) {
  const int64_t size = std::ssize(sequence.items);
  require(position >= -size && position < size + slack, "position {} is out of range for a sequence of {}", position,
          size);
  return position < 0 ? position + size : position;
}

int64_t position_input(const Call& call, size_t index, int64_t fallback) {
  return call.input(index).is_none() ? fallback : to_int(call.input(index).tensor());
}

void sequence_construct(Call& call) {
  Sequence sequence;
  for (size_t i = 0; i < call.input_count(); ++i) sequence.items.push_back(call.input(i));
  call.set(0, std::move(sequence));
}

Value sequence_at(const Sequence& sequence, int64_t position) {
  return sequence.items[static_cast<size_t>(position_in(sequence, position))];
}

// These two edit in place where they can, so that a loop builds a sequence in linear time.
void sequence_insert(Call& call) {
  const Sequence& before = call.input(0).sequence();
  const Value& item = call.input(1);
  require(before.items.empty() || before.items[0].element_type() == item.element_type(),
          "the tensor's type differs from the sequence's");
  const int64_t position = position_in(before, position_input(call, 2, std::ssize(before.items)), 1);
  Value result = call.take(0);
  auto& items = result.sequence_to_edit().items;
  items.insert(items.begin() + position, item);
  call.set(0, std::move(result));
}

void sequence_erase(Call& call) {
  const int64_t position = position_in(call.input(0).sequence(), position_input(call, 1, -1));
  Value result = call.take(0);
  auto& items = result.sequence_to_edit().items;
  items.erase(items.begin() + position);
  call.set(0, std::move(result));
}

Kernel concat_from_sequence(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), new_axis = node.flag("new_axis")](const Sequence& sequence) {
    return concatenate(sequence.items, axis, new_axis);
  };
}

Kernel split_to_sequence(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), keep = node.flag("keepdims")](const Value& input,
                                                                           const OptionalTensor& split) {
    const Carrier carrier(Carry::kBits, {&input, 1});
    const Tensor x = carrier.encode(input);
    const int64_t size = x.size(normalize_axis(axis, x.dim()));
    Ints sizes = split ? to_ints(*split) : Ints{1};
    if (!split || split->dim() == 0) {
      const int64_t part = sizes[0];
      require(part > 0, "split must be positive");
      element_count({size / part, sizeof(c10::TensorImpl)});  // Even an empty part takes memory.
      sizes.assign(static_cast<size_t>(size / part), part);
      if (size % part != 0) sizes.push_back(size % part);
    }
    Sequence sequence;
    for (const Tensor& part : x.split_with_sizes(sizes, axis))
      sequence.items.push_back(carrier.decode(split || keep ? part : part.squeeze(axis)));
    return sequence;
  };
}

Value optional_get_element(const Value& optional) {
  require(!optional.is_none(), "the optional is empty");
  return optional;
}

}  // namespace

void add_sequence_ops(Registry& ops) {
  // A shape does not describe a sequence or an optional, so nothing about these follows from shapes.
  const auto add = [&](const std::string& name, int64_t since, auto definition) {
    ops.add(name, since, definition).depends_on(Dependence::kInputValues).runs_on(Placement::kAnywhere);
  };
  add("ConcatFromSequence", 11, concat_from_sequence);
  add("SequenceAt", 11, sequence_at);
  add("SequenceConstruct", 11, sequence_construct);
  add("SequenceEmpty", 11, [] { return Sequence{}; });
  add("SequenceErase", 11, sequence_erase);
  add("SequenceInsert", 11, sequence_insert);
  add("SequenceLength", 11, [](const Sequence& sequence) { return int_scalar(std::ssize(sequence.items)); });
  add("SplitToSequence", 11, split_to_sequence);

  add("Optional", 15, [](const Value& content) { return content; });
  add("OptionalGetElement", 15, optional_get_element);
  add("OptionalHasElement", 15,
      [](const Value& optional) { return at::scalar_tensor(!optional.is_none(), at::kBool); });
}

}  // namespace rushlight::ops
