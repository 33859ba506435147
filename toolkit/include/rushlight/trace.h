// Building ONNX graphs by computing with them. See docs/tracing.md.
#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {
namespace trace {

class Traced;
class Tracer;
struct Recording;
struct Entry;
using TracedList = std::vector<Traced>;

/// An input of an operator: a traced value, a constant, or `std::nullopt` for one that is omitted.
/// A constant takes the element type that the operator's schema and its other inputs call for.
class Argument {
 public:
  Argument(std::nullopt_t) {}
  Argument(const Traced& traced);
  Argument(Value value) : constant_(std::move(value)) {}
  Argument(const Tensor& tensor) : constant_(tensor) {}
  Argument(const Ints& list) : constant_(int_tensor(list)) {}
  Argument(const Floats& list);
  Argument(const Names& list) : constant_(Strings{{std::ssize(list)}, list}) {}
  Argument(const std::string& string) : constant_(Strings{{}, {string}}) {}
  Argument(const char* string) : Argument(std::string(string)) {}
  Argument(bool truth);
  /// Beside nothing that says otherwise, it is a float.
  Argument(double number);
  template <std::integral Integer>
  Argument(Integer number) : constant_(int_scalar(static_cast<int64_t>(number))) {}

  /// Nothing if it is a constant or omitted.
  std::optional<Traced> traced() const;

 private:
  friend Recording;
  friend Tracer;
  std::shared_ptr<const Entry> entry_;
  Value constant_;
  bool is_number_ = false;
};
using Arguments = std::vector<Argument>;

/// An attribute, from whichever C++ type is at hand. The schema decides between INT and FLOAT.
struct Setting {
  Attribute attribute;

  Setting(Attribute given) : attribute(std::move(given)) {}
  template <std::integral Integer>
  Setting(Integer number) : attribute{static_cast<int64_t>(number)} {}
  Setting(double number) : attribute{static_cast<float>(number)} {}
  Setting(ElementType type) : attribute{static_cast<int64_t>(type)} {}
  Setting(std::string string) : attribute{std::move(string)} {}
  Setting(const char* string) : Setting(std::string(string)) {}
  Setting(Ints list) : attribute{std::move(list)} {}
  Setting(Floats list) : attribute{std::move(list)} {}
  Setting(Names list) : attribute{std::move(list)} {}
  Setting(const Tensor& tensor) : attribute{Constant{.value = tensor}} {}
  /// A lookup table. It is spelled as the operator wants it: a JSON object for "vocab", two lists for LabelEncoder and
  /// CategoryMapper, and otherwise a line for each entry.
  using Table = std::vector<std::pair<Value, Value>>;
  template <class Key, class Item>
  Setting(const std::map<Key, Item>& map) : table(std::in_place) {
    for (const auto& [key, item] : map) table->emplace_back(cell(key), cell(item));
  }
  std::optional<Table> table;

 private:
  static Value cell(const std::string& string) { return Strings{{}, {string}}; }
  static Value cell(const Ints& list) { return int_tensor(list); }
  static Value cell(std::integral auto number) { return int_scalar(static_cast<int64_t>(number)); }
  static Value cell(double number);
};
using Settings = std::map<std::string, Setting>;

/// `start:stop:step`, as in Python. The ends may be traced.
struct Slice {
  std::optional<Argument> start;
  std::optional<Argument> stop;
  int64_t step = 1;
};
struct NewAxis {};
struct Ellipsis {};
/// An integer or a traced tensor picks along its axis, as Gather does.
using Index = std::variant<Slice, NewAxis, Ellipsis, Argument>;

/// A value of a graph that is being recorded. Copies are the same value.
class Traced {
 public:
  const std::string& name() const;
  /// What holds for any input, as far as that is known.
  const Type& type() const;
  bool has_value() const;
  /// What it is for the inputs being traced. Throws if one of those has only a type.
  const Value& value() const;
  const Tensor& tensor() const { return value().tensor(); }
  /// Throws if it is not known.
  int64_t rank() const;
  Tracer tracer() const;
  /// The same value, with a type that inference could not find.
  Traced with_type(Type type) const;

  /// The sizes are traced, so they stay dynamic in the graph.
  Traced shape() const;
  Traced size(int64_t axis) const;
  Traced to(ElementType type) const;

  Traced index(const std::vector<Index>& indices) const;
  Traced operator[](const Argument& index) const { return this->index({index}); }
  Traced operator[](const Slice& slice) const { return index({slice}); }

  /// `sizes` are numbers and traced scalars, or one traced vector.
  Traced reshape(const Arguments& sizes) const;
  /// A size of -1 leaves its axis as it is.
  Traced expand(const Arguments& sizes) const;
  Traced repeat(const Arguments& counts) const;
  Traced transpose(int64_t first, int64_t second) const;
  Traced permute(const Ints& axes) const;
  Traced squeeze(std::optional<int64_t> axis = {}) const;
  Traced unsqueeze(int64_t axis) const;

  Traced abs() const;
  Traced matmul(const Argument& other) const;
  Traced pow(const Argument& exponent) const;
  Traced softmax(int64_t axis = -1) const;
  Traced argmax(int64_t axis = -1, bool keep = false) const;
  Traced cumsum(int64_t axis) const;
  Traced masked_fill(const Argument& mask, const Argument& fill) const;
  /// Without `axes`, over all of them.
  Traced sum(const Ints& axes = {}, bool keep = false) const;
  Traced mean(const Ints& axes = {}, bool keep = false) const;
  Traced any(const Ints& axes = {}, bool keep = false) const;
  Traced all(const Ints& axes = {}, bool keep = false) const;

 private:
  friend Argument;
  friend Recording;
  friend Tracer;
  explicit Traced(std::shared_ptr<const Entry> entry) : entry_(std::move(entry)) {}
  std::shared_ptr<const Entry> entry_;
};

/// The outputs of a node. Where a single value is wanted, they stand for the first.
struct Outputs : TracedList {
  operator Traced() const { return at(0); }
  operator Argument() const { return at(0); }
};

struct TracerOptions {
  int64_t opset = 21;
  /// `model()` replays the graph, and throws at the first step that differs from what was computed while tracing.
  bool verify = false;
  /// Without it nothing is computed, even from constants.
  bool compute = true;
  /// It must outlive the tracer.
  const Registry* registry = &standard_registry();
};

/// What a loop's body gives.
struct Step {
  TracedList states;
  TracedList scanned;                ///< Stacked over the iterations.
  std::optional<Traced> keep_going;  ///< For Loop: it ends early once this is false.
};

/// Records a graph. Copies share it. It is for one thread at a time.
class Tracer {
 public:
  explicit Tracer(const TracerOptions& options = {});
  int64_t opset() const;

  /// An input whose sizes are all dynamic, unless `declared` fixes some.
  Traced input(const std::string& name, const Value& example, std::optional<Type> declared = {});
  /// An input without a value. Nothing that depends on it is computed.
  Traced input(const std::string& name, Type type);
  Traced constant(const Argument& value, const std::string& name = "constant");
  void output(const std::string& name, const Traced& value);

  /// Calls "Op" or "domain:Op". It gives the outputs that its schema requires, or else `count` of them.
  Outputs op(const std::string& name, const Arguments& arguments, const Settings& settings = {}, size_t count = 0);
  /// Chooses the version of a domain other than the default one, before it is first used.
  void import(const std::string& domain, int64_t version);

  Traced zeros(const Arguments& sizes, ElementType type = ElementType::kFloat);
  Traced ones(const Arguments& sizes, ElementType type = ElementType::kFloat);
  /// A vector of int64 from numbers, and traced scalars and vectors.
  Traced sizes(const Arguments& parts);

  /// Each lambda is called once, and may use the values around it. These give the final states, then the stacks.
  TracedList loop(const Argument& trips, const Arguments& states,
                  const std::function<Step(const Traced& iteration, const TracedList& states)>& body,
                  const Argument& condition = true);
  TracedList scan(const Arguments& states, const Arguments& sequences,
                  const std::function<Step(const TracedList& states, const TracedList& items)>& body);
  TracedList branch(const Traced& condition, const std::function<TracedList()>& if_true,
                    const std::function<TracedList()>& if_false);

  using Body = std::function<TracedList(const TracedList&)>;
  /// Something to call that the model keeps as a local function. It is traced once for each set of types and ranks.
  std::function<TracedList(const Arguments&)> function(const std::string& name, Body body);
  /// Inlines a model. The arguments are its inputs that have no default, in order.
  TracedList call(const Model& model, const Arguments& arguments);

  /// What the outputs so far need.
  Model model() const;
  void save(const std::filesystem::path& path) const { model().save(path); }

 private:
  friend Traced;
  explicit Tracer(std::shared_ptr<Recording> recording) : recording_(std::move(recording)) {}
  std::shared_ptr<Recording> recording_;
};

/// The first output of an operator, on the tracer of its arguments.
Traced apply(const std::string& op, const Arguments& arguments, const Settings& settings = {});
Traced cat(const Arguments& parts, int64_t axis = 0);
Traced where(const Argument& condition, const Argument& if_true, const Argument& if_false);

/// As in ONNX, types are never promoted and integer division truncates. `+` also joins strings.
Traced operator+(const Argument& a, const Argument& b);
Traced operator-(const Argument& a, const Argument& b);
Traced operator*(const Argument& a, const Argument& b);
Traced operator/(const Argument& a, const Argument& b);
Traced operator%(const Argument& a, const Argument& b);
Traced operator==(const Argument& a, const Argument& b);
Traced operator!=(const Argument& a, const Argument& b);
Traced operator<(const Argument& a, const Argument& b);
Traced operator<=(const Argument& a, const Argument& b);
Traced operator>(const Argument& a, const Argument& b);
Traced operator>=(const Argument& a, const Argument& b);
/// Logical for bool, bitwise for integers.
Traced operator&(const Argument& a, const Argument& b);
Traced operator|(const Argument& a, const Argument& b);
Traced operator^(const Argument& a, const Argument& b);
Traced operator~(const Traced& x);
Traced operator-(const Traced& x);
inline Traced operator&&(const Traced& a, const Traced& b) { return a & b; }
inline Traced operator||(const Traced& a, const Traced& b) { return a | b; }
inline Traced operator!(const Traced& x) { return ~x; }

/// A tensor type. A size of -1 is dynamic.
Type tensor_type(ElementType element, const Ints& sizes);

/// A model of one operator, with the inputs "input_0", ... in the types and ranks of the examples, and "output_0", ...
Model op_model(const std::string& op, const std::vector<Value>& examples, const Settings& settings = {},
               size_t outputs = 0, const TracerOptions& options = {});

}  // namespace trace
}  // namespace RUSHLIGHT_API rushlight
