#include "rushlight/random_inputs.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

#include "support/text.h"

namespace rushlight {
namespace {

using Symbols = std::map<std::string, int64_t>;

void learn_symbols(const Type& type, at::IntArrayRef shape, Symbols& symbols) {
  if (!type.shape || type.shape->size() != shape.size()) return;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (const std::string& symbol = (*type.shape)[i].symbol; !symbol.empty()) symbols.emplace(symbol, shape[i]);
  }
}

Ints settle_shape(const Type& type, const Symbols& symbols) {
  if (!type.shape) fail("its rank is not declared, so it needs a shape");
  Ints shape;
  for (const Dimension& dimension : *type.shape) {
    const auto known = symbols.find(dimension.symbol);
    shape.push_back(known != symbols.end() ? known->second : std::max<int64_t>(dimension.size.value_or(1), 1));
  }
  return shape;
}

Tensor draw(const Type& type, const Ints& shape, std::pair<double, double> range, const at::Generator& generator) {
  require(type.kind == Type::Kind::kTensor && type.element != ElementType::kString, "{} cannot be drawn at random",
          describe(type));
  const auto [low, high] = range;
  require(low <= high, "the range [{}, {}] is empty", low, high);
  element_count(shape);
  const at::ScalarType dtype = dtype_of(type.element);
  const Tensor unit = at::rand(shape, generator, at::kDouble);
  if (!is_integer(dtype) && dtype != at::kBool) return convert(unit * (high - low) + low, dtype);
  return convert((unit * (std::floor(high) - std::ceil(low) + 1)).floor() + std::ceil(low), dtype);
}

}  // namespace

void add_random_inputs(Feeds& feeds, const Session& session, const RandomInputs& options) {
  Symbols symbols;
  for (const auto& [name, shape] : options.shapes) learn_symbols(session.input(name).type, shape, symbols);
  for (const auto& [name, value] : feeds) {
    if (value.element_type() != ElementType::kUndefined)
      learn_symbols(session.input(name).type, value.shape(), symbols);
  }
  for (const auto& [name, range] : options.ranges) {
    if (!name.empty()) session.input(name);
  }
  const at::Generator generator = at::detail::createCPUGenerator(options.seed);
  for (const ValueInfo& input : session.inputs()) {
    if (feeds.contains(input.name) || input.type.kind == Type::Kind::kOptional) continue;
    auto range = options.ranges.find(input.name);
    if (range == options.ranges.end()) range = options.ranges.find("");
    const auto shape = options.shapes.find(input.name);
    feeds[input.name] = in_context(
        [&] { return text("input '{}'", input.name); },
        [&] {
          return draw(input.type, shape != options.shapes.end() ? shape->second : settle_shape(input.type, symbols),
                      range != options.ranges.end() ? range->second : std::pair(0.0, 1.0), generator);
        });
  }
}

}  // namespace rushlight
