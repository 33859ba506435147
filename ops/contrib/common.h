// What the operators of onnxruntime-extensions share.
#pragma once

#include <unordered_map>

#include "ops/common.h"

namespace rushlight::ops::contrib {

/// Registers an operator under both of the library's domains.
template <class Definition>
void add(Registry& ops, const std::string& name, Definition definition) {
  for (const std::string domain : {"ai.onnx.contrib:", "com.microsoft.extensions:"})
    ops.add(domain + name, 1, definition).depends_on(Dependence::kInputValues).runs_on(Placement::kHost);
}

/// The parts between any of the separators.
std::vector<std::string_view> split(std::string_view table, std::string_view separators, bool keep_empty = false);
/// Throws unless the field is a decimal integer.
int64_t parse_integer(std::string_view field);

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};
/// Can be searched with a string_view.
template <class T>
using TextMap = std::unordered_map<std::string, T, TextHash, std::equal_to<>>;

}  // namespace rushlight::ops::contrib
