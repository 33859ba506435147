// Most changes to a model's bytes only break the protobuf. These change the model, and so reach the operators.
#include <ATen/ATen.h>

#include <random>

#include "rushlight/schema.h"
#include "rushlight/session.h"
#include "support/text.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);

namespace rushlight {
namespace {

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  size_t below(size_t limit) { return random_() % limit; }

  void change(Model& model) {
    if (below(20) == 0 && !model.opsets.empty()) model.opsets.begin()->second = 1 + static_cast<int64_t>(below(27));
    for (size_t count = 1 + below(3); count > 0; --count) change(model.graph, model.opsets);
  }

 private:
  template <class Items>
  auto& pick(Items& items) {
    return *std::next(items.begin(), static_cast<ptrdiff_t>(below(items.size())));
  }

  int64_t integer() {
    static constexpr auto kEdges =
        std::to_array<int64_t>({INT64_MIN, INT64_MAX, INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 62, 65, 1000});
    return below(5) == 0 ? pick(kEdges) : static_cast<int64_t>(below(9)) - 3;
  }
  float real() {
    static constexpr std::array kEdges{NAN, HUGE_VALF, -HUGE_VALF, 1e30F, 1e-30F, 0.5F};
    return below(2) == 0 ? pick(kEdges) : static_cast<float>(integer());
  }

  void change(int64_t& number) { number = integer(); }
  void change(float& number) { number = real(); }
  void change(std::string& string) {
    const size_t size = string.size();
    string.resize(size + 8);
    string.resize(LLVMFuzzerMutate(string.data(), size, string.size()));
  }
  template <class Item>
  void change(std::vector<Item>& items) {
    if (items.empty() || below(4) == 0) {
      items.resize(below(items.size() + 3), items.empty() ? Item{} : Item(items.back()));
    } else {
      change(pick(items));
    }
  }

  void change(Value& value) {
    Ints shape = value.shape().vec();
    if (!value.is_tensor()) {
      Names items = value.strings().items;
      change(items);
      value = Strings{std::ssize(items) == element_count(shape) ? shape : Ints{std::ssize(items)}, items};
      return;
    }
    at::ScalarType dtype = value.tensor().scalar_type();
    Tensor numbers = convert(value.tensor(), is_integer(dtype) ? at::kLong : at::kDouble).flatten().clone();
    if (below(8) == 0) {
      dtype = dtype_of(static_cast<ElementType>(1 + below(26)));
    } else if (below(2) == 0 && numbers.numel() > 0) {
      numbers[static_cast<int64_t>(below(static_cast<size_t>(numbers.numel())))].fill_(
          is_integer(dtype) ? at::Scalar(integer()) : real());
    } else {
      if (shape.empty() || below(3) == 0) shape.resize(below(shape.size() + 3), 1);
      if (!shape.empty()) pick(shape) = static_cast<int64_t>(below(below(4) == 0 ? 40 : 5));
      numbers = numbers.numel() == 0 ? at::ones({element_count(shape)})
                                     : numbers.take(at::arange(element_count(shape)).remainder(numbers.numel()));
    }
    value = convert(numbers.view(shape), dtype);
  }

  void change(Attribute& attribute, const Opsets& opsets) {
    std::visit(
        [&]<class T>(T& value) {
          if constexpr (std::is_same_v<T, Graph>) {
            change(value, opsets);
          } else if constexpr (std::is_same_v<T, Constant>) {
            change(value.value);
          } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string> || std::is_same_v<T, Ints> ||
                               std::is_same_v<T, Floats> || std::is_same_v<T, Names>) {
            change(value);
          }
        },
        attribute.value);
  }

  void add_attribute(Node& node, const Opsets& opsets) {
    const Schema* schema =
        find_schema(node.domain, node.op_type, opsets.contains(node.domain) ? opsets.at(node.domain) : 1);
    if (!schema || schema->attribute_kinds.empty()) return;
    const auto& [key, kind] = pick(schema->attribute_kinds);
    if (kind == "INT") node.attributes[key] = {integer()};
    if (kind == "FLOAT") node.attributes[key] = {real()};
    if (kind == "INTS") node.attributes[key] = {Ints(below(5), integer())};
    if (kind == "FLOATS") node.attributes[key] = {Floats(below(5), real())};
  }

  void change(Graph& graph, const Opsets& opsets) {
    if (below(2) == 0 && !graph.initializers.empty()) {
      change(pick(graph.initializers).value);
      return;
    }
    if (graph.nodes.empty()) return;
    Node& node = pick(graph.nodes);
    Names names{""};
    for_each_name(graph, [&](const std::string& name) { names.push_back(name); });
    static const auto kOperators = standard_registry().list();
    switch (below(14)) {
      case 0: node.inputs.resize(below(node.inputs.size() + 3), pick(names)); break;
      case 1: node.outputs.resize(below(node.outputs.size() + 3), below(2) == 0 ? "" : text("new{}", below(99))); break;
      case 2: (node.inputs.empty() ? node.name : pick(node.inputs)) = pick(names); break;
      case 3: (node.outputs.empty() ? node.name : pick(node.outputs)) = ""; break;
      case 4: graph.outputs.resize(below(graph.outputs.size() + 2), {pick(names)}); break;
      case 5: graph.inputs.resize(below(graph.inputs.size() + 2), {"extra"}); break;
      case 6: {
        const Registry::Listing& other = pick(kOperators);
        std::tie(node.domain, node.op_type) = std::pair(other.domain, other.op_type);
        break;
      }
      case 7:
      case 8: add_attribute(node, opsets); break;
      case 9:
        if (!node.attributes.empty()) node.attributes.erase(std::string(pick(node.attributes).first));
        break;
      default:
        if (!node.attributes.empty()) change(pick(node.attributes).second, opsets);
    }
  }

  std::mt19937 random_;
};

}  // namespace
}  // namespace rushlight

extern "C" RUSHLIGHT_API size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  using namespace rushlight;
  if (Mutator mutator(seed); mutator.below(5) != 0) {
    try {
      Model model = Model::from_bytes({data, size});
      mutator.change(model);
      if (const std::string bytes = model.to_bytes(); bytes.size() <= most) return bytes.copy(data, most);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then its bytes are changed.
    }
  }
  return LLVMFuzzerMutate(data, size, most);
}
