#pragma once

#include <absl/container/flat_hash_set.h>

#include <vector>

#include "rushlight/plan.h"
#include "rushlight/shape_cache.h"

namespace rushlight {

/// Where a value lives: in a slot of the run's frame, among the plan's constants, or nowhere.
struct Operand {
  enum class Place : uint8_t { kNowhere, kSlot, kConstant };
  Place place = Place::kNowhere;
  uint32_t index = 0;
};

struct Step {
  Node node;
  Kernel kernel;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  /// The inputs that the kernel may take, and the slots to clear after it.
  Positions expiring;
  std::vector<uint32_t> drops;
  /// Pairs of inputs to which the schema gives one type. ATen would promote them silently.
  std::vector<std::pair<uint32_t, uint32_t>> same_type;
  /// The shapes of the plan's inputs decide the outputs. `remembered` are those that other kinds of step read.
  bool follows_from_shapes = false;
  std::vector<uint32_t> remembered;
};

struct Plan::Program {
  std::vector<Step> steps;
  std::vector<Value> constants;
  std::vector<Operand> outputs;
  size_t input_count = 0;  ///< The inputs fill the first slots.
  size_t slot_count = 0;
  size_t widest_step = 0;
  bool has_shape_steps = false;
  /// The remembered values of all steps, in order.
  ShapeCache<std::vector<Value>> shape_values;
  /// The memory of the constants, of which a remembered value may be a view.
  absl::flat_hash_set<const c10::StorageImpl*> constant_storages;
};

}  // namespace rushlight
