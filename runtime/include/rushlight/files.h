#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <string>
#include <string_view>

#include "rushlight/model.h"

namespace RUSHLIGHT_API rushlight {

inline constexpr size_t kSniffedBytes = 256;
/// What a file is, going by its first bytes, if it is of a kind that is often mistaken for a model or a tensor.
std::optional<std::string_view> mistaken_kind(std::string_view start);

std::string read_file(const std::filesystem::path& path);
/// Replaces the file only once all that `write` produces has reached the disk.
void write_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);
void write_file(const std::filesystem::path& path, std::string_view content);

/// Rows of a table that `LoadOptions::map_tables` left in its file, each flattened. Touching the mapping instead can
/// make megabytes resident for each row. Undefined for any other tensor, and for short rows. The indices are contiguous
/// int64, and in range.
Tensor read_rows_from_file(const Tensor& table, const Tensor& indices);

/// Reads a TensorProto, SequenceProto, MapProto or OptionalProto, as `declared` calls for.
Constant load_proto_value(const std::filesystem::path& path, const Type& declared = {});
/// The name in such a file, whichever kind it holds; empty if it has none.
std::string proto_value_name(const std::filesystem::path& path);
void save_proto_value(const std::filesystem::path& path, const Constant& value, const Type& declared = {});

}  // namespace RUSHLIGHT_API rushlight
