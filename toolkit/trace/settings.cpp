// From settings to attributes.
#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "rushlight/schema.h"
#include "support/text.h"
#include "toolkit/trace/recording.h"

namespace rushlight::trace {
namespace {

using Table = Setting::Table;

std::string spelled(const Value& cell) {
  if (!cell.is_strings()) return join(to_ints(cell.tensor()), " ");
  const std::string& item = cell.strings().items.at(0);
  require(item.find_first_of("\t\n") == std::string::npos, "a table of lines cannot hold a tab or a line break");
  return item;
}

// One side of a table as the attribute "<prefix>strings", "<prefix>int64s" or "<prefix>floats".
void add_column(Attributes& attributes, const std::string& prefix, const Table& table,
                Value Table::value_type::* side) {
  Names strings;
  Ints integers;
  Floats reals;
  for (const auto& row : table) {
    const Value& cell = row.*side;
    if (cell.is_strings()) {
      strings.push_back(cell.strings().items.at(0));
    } else if (cell.tensor().is_floating_point()) {
      reals.push_back(static_cast<float>(to_double(cell.tensor())));
    } else {
      integers.push_back(to_int(cell.tensor()));
    }
  }
  require(std::max({strings.size(), integers.size(), reals.size()}) == table.size(), "a side of the table mixes types");
  if (!strings.empty()) attributes[prefix + "strings"] = {std::move(strings)};
  if (!integers.empty()) attributes[prefix + "int64s"] = {std::move(integers)};
  if (!reals.empty()) attributes[prefix + "floats"] = {std::move(reals)};
}

void add_table(Attributes& attributes, const Node& node, const std::string& key, Table table) {
  if (node.domain == "ai.onnx.ml") {
    const bool is_mapper = node.op_type == "CategoryMapper";
    add_column(attributes, is_mapper ? "cats_" : "keys_", table, &Table::value_type::first);
    add_column(attributes, is_mapper ? "cats_" : "values_", table, &Table::value_type::second);
    return;
  }
  // These tables have the text first, whichever way they are looked up.
  for (auto& [from, to] : table) {
    if (key != "added_tokens" && to.is_strings() && !from.is_strings()) std::swap(from, to);
  }
  if (key == "vocab") {
    nlohmann::json vocabulary = nlohmann::json::object();
    for (const auto& [token, id] : table) vocabulary[token.strings().items.at(0)] = to_int(id.tensor());
    attributes[key] = {vocabulary.dump()};
  } else if (key == "vocab_file" || key == "id_vocab") {
    Names tokens(table.size());
    for (const auto& [token, id] : table) {
      const auto line = static_cast<size_t>(to_int(id.tensor()));
      require(line < tokens.size() && tokens[line].empty(), "the ids of '{}' must be 0 to {}, each once", key,
              tokens.size() - 1);
      tokens[line] = spelled(token);
    }
    attributes[key] = {join(tokens, "\n")};
  } else {
    attributes[key] = {
        join(table, "\n", [](const auto& row) { return spelled(row.first) + "\t" + spelled(row.second); })};
  }
}

Attribute as_kind(Attribute attribute, const std::string& kind) {
  const auto* integer = std::get_if<int64_t>(&attribute.value);
  const auto* integers = std::get_if<Ints>(&attribute.value);
  if (integer && kind == "FLOAT") return {static_cast<float>(*integer)};
  if (integer && kind == "INTS") return {Ints{*integer}};
  if (integers && kind == "FLOATS") return {Floats(integers->begin(), integers->end())};
  return attribute;
}

}  // namespace

Value Setting::cell(double number) { return at::scalar_tensor(number, at::kFloat); }

Attributes attributes_for(const Node& node, const Settings& settings) {
  const Schema* schema = find_schema(node);
  Attributes attributes;
  for (const auto& [key, setting] : settings) {
    if (setting.table) {
      add_table(attributes, node, key, *setting.table);
    } else if (schema && !schema->attribute_kinds.contains(key)) {
      fail("it has no attribute '{}' at opset {}; it takes {}", key, node.opset,
           schema->attribute_kinds.empty() ? "none" : join(std::views::keys(schema->attribute_kinds)));
    } else {
      attributes[key] = schema ? as_kind(setting.attribute, schema->attribute_kinds.at(key)) : setting.attribute;
    }
  }
  return attributes;
}

}  // namespace rushlight::trace
