// Values as files and as text.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {

/// In lower case, such as ".npy".
std::string extension_of(const std::filesystem::path& path);

/// NumPy's format, in any version, order and byte order. Pickled objects are refused.
Value parse_npy(std::string_view bytes);
std::string to_npy(const Value& value);
/// Whether NumPy has a dtype for values of this type. An unknown type counts as one that it has.
bool fits_npy(const Type& type);

/// A .npz file whose arrays are read when they are asked for.
class NpzReader {
 public:
  explicit NpzReader(const std::filesystem::path& path);
  const Names& names() const;
  Value read(size_t index) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// What one runner has in a file from Polygraphy's --save-outputs. A file of inputs is one runner without a name.
struct PolygraphyRunner {
  std::string name;
  std::vector<Feeds> iterations;
};
/// There is at least one, and each has at least one iteration.
std::vector<PolygraphyRunner> load_polygraphy_runners(const std::filesystem::path& path);
/// The first iteration of the first of those.
Feeds load_polygraphy(const std::filesystem::path& path);
Feeds load_npz(const std::filesystem::path& path);
void save_npz(const std::filesystem::path& path, const std::vector<Constant>& values);

/// A JSON literal as the declared type: nested lists for a tensor, a list for a sequence, an object for a map.
Value parse_literal(std::string_view literal, const Type& declared);
/// A .npy or .pb file, a .json file that holds a literal, text with a string on each line, or an image.
Value load_value(const std::filesystem::path& path, const Type& declared);

/// Converts a tensor to another element type. Throws if an integer type cannot hold one of the numbers.
Tensor convert_exactly(const Tensor& tensor, ElementType to);

/// "<prefix>_0.pb", "<prefix>_1.pb" and so on, as far as they exist in a folder.
std::vector<std::filesystem::path> numbered_files(const std::filesystem::path& folder, std::string_view prefix);
/// The input_K.pb files of a folder. Each goes by its name if the session knows that, and else by its position.
Feeds load_input_folder(const std::filesystem::path& folder, const Session& session);

}  // namespace RUSHLIGHT_API rushlight
