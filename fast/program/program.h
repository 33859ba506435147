// A graph of small tensors, compiled for known shapes into a list of vector loops over one array.
// Running it allocates nothing and dispatches nothing.
#pragma once

#include "fast/common.h"

namespace rushlight::fast {

/// A larger tensor has enough work to pay for a kernel of its own.
inline constexpr int64_t kMostRegisterElements = 8192;

/// A value of the graph. Floats and bools are held as floats. An int64 must be a single number, and takes two places.
struct Register {
  ElementType type = ElementType::kUndefined;
  Ints shape;
  int64_t offset = -1;  ///< In the array; negative if the value is not there.
  Value known;          ///< If it is known when compiling.
  int64_t input = -1;   ///< For a large input, which stays where it is: its position.
  bool varies = false;  ///< From one iteration to the next.

  int64_t count() const { return element_count(shape); }
  int64_t places() const { return type == ElementType::kInt64 ? 2 : count(); }
};

struct Machine;

struct Instruction {
  simd::SpanOp op = nullptr;
  int32_t out = 0;
  std::array<int32_t, 3> operands{};
  int32_t count = 0;
  std::function<void(const Machine&)> other;  ///< Whatever is not one span kernel.
};
using Instructions = std::vector<Instruction>;

struct Program {
  Floats image;  ///< The array with its constants in place.
  std::vector<Register> inputs;
  std::vector<Register> outputs;
  Instructions setup;  ///< What does not vary.
  Instructions body;
  Instructions commit;  ///< Moves the new states to where the next iteration reads them.

  /// About how much memory it holds. Its weights belong to the graph.
  size_t bytes() const {
    constexpr size_t kBytesOfAnInstruction = 256;
    // A place is a float, and may have an int64 in the table of the instruction that gathers it.
    return image.size() * (sizeof(float) + sizeof(int64_t)) + (setup.size() + body.size()) * kBytesOfAnInstruction;
  }
};

/// The state of one run of a program.
struct Machine {
  explicit Machine(const Program& program);
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine();

  Tensor memory;
  float* array;
  Tensors large_inputs;

  void run(const Instructions& instructions) const {
    for (const Instruction& step : instructions) {
      if (step.op) {
        step.op(array + step.out, array + step.operands[0], array + step.operands[1], array + step.operands[2],
                step.count);
      } else {
        step.other(*this);
      }
    }
  }

  int64_t integer(int64_t offset) const;
  void set_integer(int64_t offset, int64_t value) const;
  void load(const Register& input, const Tensor& tensor);
  Tensor read(const Register& value) const;
};

/// A tensor of this type and shape from the places that hold it.
Tensor from_places(const float* places, ElementType type, at::IntArrayRef shape);

/// An input of a graph to compile.
struct Argument {
  ElementType type = ElementType::kUndefined;
  Ints shape;
  bool varies = false;
  std::optional<size_t> next;  ///< For a state: the output that is its next value.

  static Argument like(const Value& value, bool varies = false, std::optional<size_t> next = {});
};

/// Whether a node is of a kind that can be compiled. Its shapes may still rule it out.
bool is_compilable(const Node& node);
/// Whether it only moves elements.
bool is_movement(const Node& node);
/// Makes a graph ready for `compile_program`. All programs of it, and any kernel that is built from the same weights
/// before the first run, then share one packed copy of them.
void bind_weights(Graph& graph);
/// Nothing if the graph has a node, a type or a size that programs cannot hold, or is invalid for these inputs.
std::optional<Program> compile_program(const Graph& graph, const std::vector<Argument>& arguments,
                                       const Target& target);

}  // namespace rushlight::fast
