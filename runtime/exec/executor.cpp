// The sequential executor.
#include <c10/util/SmallVector.h>

#include "runtime/exec/program.h"
#include "runtime/exec/streams.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Pointers = c10::SmallVector<Value*, 16>;

class Frame {
 public:
  Frame(const Plan::Program& program, std::vector<Value> inputs)
      : program_(program), slots_(std::move(inputs)), pointers_(program.widest_step) {
    slots_.resize(program.slot_count);
  }

  Value& operator[](uint32_t slot) { return slots_[slot]; }

  Value* find(const Operand& operand) {
    switch (operand.place) {
      case Operand::Place::kSlot: return &slots_[operand.index];
      // A constant is never an output and never expires, so no call writes to it.
      case Operand::Place::kConstant: return const_cast<Value*>(&program_.constants[operand.index]);
      default: return nullptr;
    }
  }

  Call call_for(const Step& step, Context& context) {
    Value** next = pointers_.data();
    for (const Operand& input : step.inputs) *next++ = find(input);
    for (const Operand& output : step.outputs) *next++ = find(output);
    return {context,
            {pointers_.data(), step.inputs.size()},
            {pointers_.data() + step.inputs.size(), step.outputs.size()},
            context.observer ? Positions{} : step.expiring};
  }

 private:
  const Plan::Program& program_;
  std::vector<Value> slots_;
  Pointers pointers_;
};

void check_types(const Step& step, const Call& call) {
  for (const auto& [first, second] : step.same_type) {
    const bool agree = call.input(first).element_type() == call.input(second).element_type();
    require(agree, "inputs {} and {} must have the same element type", first, second);
  }
}

// A view or an empty tensor takes no memory, so no allocation has checked its shape.
void check_sizes(const Call& call) {
  constexpr int64_t kSurelyAllowed = 1 << 16;
  for (size_t i = 0; i < call.output_count(); ++i) {
    const int64_t count = call.output(i).is_tensor() ? call.output(i).tensor().numel() : 1;
    if (count == 0 || count > kSurelyAllowed) element_count(call.output(i).shape());
  }
}

void run_observed(const Step& step, Call& call) {
  Context& context = call.context();
  context.observer->before(step.node, call);
  context.scopes.push_back({&step.node});
  step.kernel(call);
  context.scopes.pop_back();
  context.observer->after(step.node, call);
}

std::string locate(const Step& step, const Call& call) {
  Names inputs;
  for (size_t i = 0; i + step.node.captures < call.input_count(); ++i) {
    const bool was_taken = call.is_expiring(i) && call.input(i).is_none();
    if (was_taken) return step.node.label();
    inputs.push_back(describe(call.input(i)));
  }
  return inputs.empty() ? step.node.label() : text("{} on {}", step.node.label(), join(inputs));
}

void run_step(const Step& step, Frame& frame, Context& context) {
  context.check_cancelled();
  Call call = frame.call_for(step, context);
  try {
    check_types(step, call);
    if (context.observer) [[unlikely]] {
      run_observed(step, call);
    } else {
      step.kernel(call);
    }
    check_sizes(call);
  } catch (const LocatedError& error) {
    throw Error(error.what());
  } catch (const std::exception& error) {
    fail("{}: {}", locate(step, call), cause_of(error));
  }
}

// A view holds all the memory of its base.
size_t bytes_held_by(const Value& value, const Plan::Program& program) {
  constexpr size_t kBytesOfAHandle = 512;
  size_t bytes = kBytesOfAHandle;
  if (value.is_tensor()) {
    const c10::StorageImpl* storage = value.tensor().storage().unsafeGetStorageImpl();
    if (!program.constant_storages.contains(storage)) bytes += storage->nbytes();
  } else if (value.is_strings()) {
    for (const std::string& item : value.strings().items) bytes += sizeof(std::string) + item.size();
  } else if (value.is_sequence()) {
    for (const Value& item : value.sequence().items) bytes += bytes_held_by(item, program);
  } else if (value.is_map()) {
    bytes += bytes_held_by(value.map().keys, program) + bytes_held_by(value.map().values, program);
  }
  return bytes;
}

void remember(const Plan::Program& program, const ShapeKey& key, std::vector<Value> values) {
  size_t bytes = 0;
  for (const Value& value : values) bytes += bytes_held_by(value, program);
  program.shape_values.insert(key, std::move(values), bytes);
}

}  // namespace

std::vector<Value> Plan::run(std::vector<Value> inputs, Context& context) const {
  const Program& program = *program_;
  require(inputs.size() == program.input_count, "the graph takes {} inputs, not {}", program.input_count,
          inputs.size());
  ShapeKey key;
  std::shared_ptr<const std::vector<Value>> recalled;
  if (program.has_shape_steps) {
    for (const Value& input : inputs) key.add(input);
    // Each stream has values of its own, so that none waits for another's, or reads them after they are freed.
    if (!context.device.is_cpu()) key.add(current_stream(context.device).id());
    recalled = program.shape_values.find(key);
  }
  std::vector<Value> remembered;
  size_t next_recalled = 0;

  Frame frame(program, std::move(inputs));
  for (const Step& step : program.steps) {
    if (recalled && step.follows_from_shapes) {
      for (const uint32_t slot : step.remembered) frame[slot] = (*recalled)[next_recalled++];
    } else {
      run_step(step, frame, context);
      for (const uint32_t slot : step.remembered) remembered.push_back(frame[slot]);
    }
    for (const uint32_t slot : step.drops) frame[slot] = {};
  }
  if (program.has_shape_steps && !recalled) remember(program, key, std::move(remembered));

  std::vector<Value> outputs;
  outputs.reserve(program.outputs.size());
  for (const Operand& output : program.outputs) {
    const Value* value = frame.find(output);
    outputs.push_back(value ? *value : Value{});
  }
  return outputs;
}

std::vector<Value> run_kernel(const Kernel& kernel, std::vector<Value> inputs, size_t output_count, Context& context) {
  std::vector<Value> outputs(output_count);
  Pointers pointers;
  for (Value& input : inputs) pointers.push_back(&input);
  for (Value& output : outputs) pointers.push_back(&output);
  Call call(context, {pointers.data(), inputs.size()}, {pointers.data() + inputs.size(), output_count});
  kernel(call);
  return outputs;
}

}  // namespace rushlight
