#include "rushlight/registry.h"

#include <tuple>

#include "runtime/exec/function_body.h"
#include "rushlight/rewrite.h"
#include "rushlight/schema.h"

namespace rushlight {
namespace {

std::pair<std::string, std::string> split_name(const std::string& name) {
  const size_t colon = name.rfind(':');
  if (colon == std::string::npos) return {"", name};
  return {name.substr(0, colon), name.substr(colon + 1)};
}

}  // namespace

Registry::Registry() = default;
Registry::Registry(const Registry&) = default;
Registry::Registry(Registry&&) noexcept = default;
Registry& Registry::operator=(const Registry&) = default;
Registry& Registry::operator=(Registry&&) noexcept = default;
Registry::~Registry() = default;

void Registry::add(Rule rule) { rules_.push_back(std::move(rule)); }

Operator& Registry::insert(const std::string& name, int64_t since) {
  const auto [domain, op_type] = split_name(name);
  const bool is_standard = newest_opset(domain).has_value() && find_schema(domain, op_type, INT32_MAX);
  return operators_[name][since] = {.dependence = is_standard ? Dependence::kInputs : Dependence::kUnknown};
}

void Registry::tune(const std::string& name, const Tuning& tuning) {
  for (auto& [since, op] : operators_.at(name)) op.tunings.push_back(tuning);
}

void Registry::set_output_shape(const std::string& name, const ShapeInference& infer) {
  for (auto& [since, op] : operators_.at(name)) op.output_shape = infer;
}

void Registry::seal() {
  for (auto& [name, versions] : operators_) {
    for (auto& [since, op] : versions) op.is_built_in = true;
  }
  for (Rule& rule : rules_) rule.is_built_in = true;
}

void Registry::set_attributes(const std::string& name, const Names& attributes) {
  for (auto& [since, op] : operators_.at(name)) op.attributes = attributes;
}

std::function<Kernel(const Node&, const Target&)> Registry::always(Kernel kernel) {
  return [kernel = std::move(kernel)](const Node&, const Target&) { return kernel; };
}

const Operator* Registry::find(const Node& node) const {
  if (node.opset > newest_opset(node.domain).value_or(INT64_MAX)) return nullptr;
  if (const auto versions = operators_.find(node.qualified_op()); versions != operators_.end()) {
    const auto newer = versions->second.upper_bound(node.opset);
    if (newer != versions->second.begin()) return &std::prev(newer)->second;
  }
  static const Operator kByFunctionBody{.build = function_body_kernel,
                                        .dependence = Dependence::kInputValues,
                                        .rewrites_subgraphs = false,
                                        .placement = Placement::kAnywhere,
                                        .is_built_in = true};
  const Schema* schema = find_schema(node);
  return schema && schema->has_function_body ? &kByFunctionBody : nullptr;
}

std::vector<Registry::Listing> Registry::list() const {
  std::map<std::pair<std::string, std::string>, Listing> sorted;
  for (const auto& [name, versions] : operators_) {
    const auto [domain, op_type] = split_name(name);
    sorted[{domain, op_type}] = {domain, op_type, versions.begin()->first, false};
  }
  for (const Schema* schema : all_schemas()) {
    if (!schema->has_function_body) continue;
    sorted.try_emplace({schema->domain, schema->op_type},
                       Listing{schema->domain, schema->op_type, schema->since, true});
  }
  std::vector<Listing> listings;
  listings.reserve(sorted.size());
  for (auto& [key, listing] : sorted) listings.push_back(std::move(listing));
  return listings;
}

}  // namespace rushlight
