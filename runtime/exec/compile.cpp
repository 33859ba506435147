// From a prepared graph to a Plan: names become slots, and last uses become drop lists.
#include <ATen/ATen.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "runtime/exec/placement.h"
#include "runtime/exec/precision.h"
#include "runtime/exec/program.h"
#include "rushlight/carrier.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Place = Operand::Place;

const Operator& operator_of(const Node& node, const Target& target) {
  const Operator* op = target.registry->find(node);
  require(op != nullptr, "the operator is not supported at opset {}", node.opset);
  return *op;
}

Value adapt_constant(const Target& target, const Value& value) {
  const Value wide = target.precision == Precision::kFloat64 ? widen_to_float64(value) : value;
  return wide.is_tensor() && wide.tensor().numel() > kLargestHostTensor ? move_to(target.device, wide) : wide;
}

Kernel with_tuning(Kernel general, ElementType type, Attempt attempt) {
  const Positions host_inputs = general.host_inputs();
  return Kernel([general = std::move(general), type, attempt = std::move(attempt)](Call& call) {
           if (call.input(0).element_type() == type) {
             if (attempt(call)) return;
             call.context().note_decline();
           }
           general(call);
         })
      .reading_on_host(host_inputs);
}

// A node's kernel as part of a plan, where it is known which of its inputs are constants.
Kernel step_kernel(const Node& node, const Target& target, const std::vector<Value>& constants, Positions fixed) {
  const bool rounds = target.precision == Precision::kFloat16 && node.subgraphs().empty();
  Target inner = target;
  if (rounds) inner.precision = Precision::kModel;
  const Placement placement = operator_of(node, target).placement;
  if (placement == Placement::kHost) inner.device = at::kCPU;
  Kernel kernel = build_kernel(node, inner);
  if (rounds && !node.inputs.empty() && !(target.keep_float32 && target.keep_float32->contains(node.id())))
    kernel = with_float16_rounding(std::move(kernel), fixed);
  return target.device.is_cpu() ? kernel : with_placement(std::move(kernel), node, placement, target.device, constants);
}

std::vector<std::pair<uint32_t, uint32_t>> same_type_pairs(const Node& node) {
  std::vector<std::pair<uint32_t, uint32_t>> pairs;
  const Schema* schema = find_schema(node);
  if (!schema) return pairs;
  absl::flat_hash_map<std::string_view, uint32_t> first_with;
  for (uint32_t i = 0; i < node.inputs.size() - node.captures; ++i) {
    const Schema::Parameter* parameter = schema->input(i);
    if (!node.has_input(i) || !parameter || !parameter->homogeneous) continue;
    if (parameter->type_variable.starts_with("tensor(")) continue;
    const auto [first, is_new] = first_with.emplace(parameter->type_variable, i);
    if (!is_new) pairs.emplace_back(first->second, i);
  }
  return pairs;
}

// The kernel has what it needs of them, and may have packed its own copy.
void drop_weights(Node& node) {
  node.details.reset();
  for (auto& [key, attribute] : node.attributes) {
    if (const auto* constant = std::get_if<Constant>(&attribute.value)) attribute.value = Type::of(constant->value);
  }
  for (Graph* graph : node.subgraphs()) {
    graph->initializers.clear();
    std::ranges::for_each(graph->nodes, drop_weights);
  }
}

void plan_drops(Plan::Program& program) {
  std::vector<bool> needed_later(program.slot_count);
  for (const Operand& output : program.outputs) {
    if (output.place == Place::kSlot) needed_later[output.index] = true;
  }
  for (Step& step : program.steps | std::views::reverse) {
    const auto drop_if_last = [&](const Operand& operand) {
      if (operand.place != Place::kSlot || needed_later[operand.index]) return false;
      needed_later[operand.index] = true;
      step.drops.push_back(operand.index);
      return true;
    };
    std::ranges::for_each(step.outputs, drop_if_last);
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const auto is_same = [&](const Operand& other) {
        return other.place == Place::kSlot && other.index == step.inputs[i].index;
      };
      if (drop_if_last(step.inputs[i]) && i < Positions::kShared && std::ranges::count_if(step.inputs, is_same) == 1) {
        step.expiring.add(i);
      }
    }
  }
}

// Finds the steps whose results the shapes of the graph's inputs decide.
void plan_shape_steps(Plan::Program& program, const std::vector<ValueInfo>& inputs, const Target& target) {
  enum class Known : uint8_t { kNothing, kShape, kValue };
  std::vector<Known> known(program.slot_count, Known::kNothing);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].type.kind == Type::Kind::kTensor) known[i] = Known::kShape;
  }
  std::vector<bool> read_elsewhere(program.slot_count);
  const auto mark_read = [&](const Operand& operand) {
    if (operand.place == Place::kSlot) read_elsewhere[operand.index] = true;
  };
  for (Step& step : program.steps) {
    Known least = Known::kValue;
    bool host_inputs_known = true;
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const Known input = step.inputs[i].place == Place::kSlot ? known[step.inputs[i].index] : Known::kValue;
      least = std::min(least, input);
      if (step.kernel.host_inputs().has(i) && input != Known::kValue) host_inputs_known = false;
    }
    const Dependence dependence = operator_of(step.node, target).dependence;
    Known result = Known::kNothing;
    if (dependence != Dependence::kUnknown && least != Known::kNothing) {
      if (least == Known::kValue || dependence == Dependence::kInputShapes) {
        result = Known::kValue;
      } else if (dependence == Dependence::kInputs && host_inputs_known) {
        result = Known::kShape;
      }
    }
    for (const Operand& output : step.outputs) {
      if (output.place == Place::kSlot) known[output.index] = result;
    }
    step.follows_from_shapes = result == Known::kValue;
    program.has_shape_steps |= step.follows_from_shapes;
    if (!step.follows_from_shapes) std::ranges::for_each(step.inputs, mark_read);
  }
  std::ranges::for_each(program.outputs, mark_read);
  for (const Value& constant : program.constants) {
    if (constant.is_tensor()) program.constant_storages.insert(constant.tensor().storage().unsafeGetStorageImpl());
  }
  for (Step& step : program.steps) {
    for (const Operand& output : step.outputs) {
      const bool is_read = output.place == Place::kSlot && read_elsewhere[output.index];
      if (step.follows_from_shapes && is_read) step.remembered.push_back(output.index);
    }
  }
}

}  // namespace

Kernel build_kernel(const Node& node, const Target& target) {
  const Operator& op = operator_of(node, target);
  Kernel kernel = op.build(node, target);
  if (op.carried != Carry::kNothing) kernel = with_carrier(std::move(kernel), node, op.carried, op.carried_input);
  if (target.precision == Precision::kFloat64) kernel = with_float64_outputs(std::move(kernel));
  if (target.plan == PlanKind::kPlain) return kernel;
  for (const Tuning& tuning : op.tunings) {
    if (Attempt attempt = tuning.build(node, target))
      kernel = with_tuning(std::move(kernel), tuning.type, std::move(attempt));
  }
  return kernel;
}

Plan::Plan(Graph graph, const Target& target, bool cache_shapes) {
  auto program = std::make_shared<Program>();
  absl::flat_hash_map<std::string, Operand> operands;
  const auto new_slot = [&](const std::string& name) {
    return operands[name] = {Place::kSlot, static_cast<uint32_t>(program->slot_count++)};
  };
  const auto find = [&](const std::string& name) {
    const auto found = operands.find(name);
    require(name.empty() || found != operands.end(), "'{}' is not defined", name);
    return name.empty() ? Operand{} : found->second;
  };
  for (const Constant& initializer : std::exchange(graph.initializers, {})) {
    operands[initializer.name] = {Place::kConstant, static_cast<uint32_t>(program->constants.size())};
    program->constants.push_back(adapt_constant(target, initializer.value));
  }
  for (const ValueInfo& input : graph.inputs) new_slot(input.name);
  program->input_count = graph.inputs.size();
  program->steps.reserve(graph.nodes.size());
  absl::flat_hash_set<std::string> made_of_nothing;
  for (Node& node : graph.nodes) {
    std::vector<Operand> inputs;
    std::vector<Value> constants;
    Positions fixed;
    for (const std::string& name : node.inputs) {
      const Operand& input = inputs.emplace_back(find(name));
      if (input.place == Place::kConstant || made_of_nothing.contains(name)) fixed.add(constants.size());
      constants.push_back(input.place == Place::kConstant ? program->constants[input.index] : Value{});
    }
    if (node.inputs.empty()) made_of_nothing.insert(node.outputs.begin(), node.outputs.end());
    Kernel kernel =
        in_context([&] { return node.label(); }, [&] { return step_kernel(node, target, constants, fixed); });
    drop_weights(node);
    Step& step = program->steps.emplace_back(std::move(node), std::move(kernel), std::move(inputs));
    for (const std::string& name : step.node.outputs) step.outputs.push_back(name.empty() ? Operand{} : new_slot(name));
    step.same_type = same_type_pairs(step.node);
    program->widest_step = std::max(program->widest_step, step.inputs.size() + step.outputs.size());
  }
  for (const ValueInfo& output : graph.outputs) program->outputs.push_back(find(output.name));
  plan_drops(*program);
  if (cache_shapes) plan_shape_steps(*program, graph.inputs, target);
  program_ = std::move(program);
}

size_t Plan::input_count() const { return program_->input_count; }
size_t Plan::output_count() const { return program_->outputs.size(); }

std::vector<const Node*> Plan::nodes() const {
  std::vector<const Node*> nodes;
  nodes.reserve(program_->steps.size());
  for (const Step& step : program_->steps) nodes.push_back(&step.node);
  return nodes;
}

}  // namespace rushlight
