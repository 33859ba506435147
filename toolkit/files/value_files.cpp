#include "rushlight/value_files.h"

#include <ATen/ATen.h>
#include <absl/strings/ascii.h>

#include <algorithm>

#include "rushlight/files.h"
#include "support/text.h"
#include "toolkit/files/media.h"

namespace rushlight {

namespace fs = std::filesystem;

Value load_value(const fs::path& path, const Type& declared) {
  if (extension_of(path) == ".pb") return load_proto_value(path, declared).value;
  const std::string bytes = read_file(path);
  const auto parse = [&] {
    if (bytes.starts_with("\x93NUMPY")) return parse_npy(bytes);
    const bool takes_bytes = declared.element == ElementType::kString || declared.element == ElementType::kUInt8;
    const bool names_a_format = extension_of(path) == ".npy" || extension_of(path) == ".json";
    if (const auto kind = mistaken_kind(bytes); kind && (names_a_format || !takes_bytes))
      fail("not a tensor: the file is {}", *kind);
    if (extension_of(path) == ".json") return parse_literal(bytes, declared);
    if (extension_of(path) == ".npy") return parse_npy(bytes);
    return declared.element == ElementType::kString ? parse_lines(bytes, declared) : parse_image(bytes, declared);
  };
  return in_context([&] { return text("'{}'", path.string()); }, parse);
}

Tensor convert_exactly(const Tensor& tensor, ElementType to) {
  const Tensor converted = convert(tensor, dtype_of(to));
  if (is_integer(converted.scalar_type()) || to == ElementType::kBool) {
    const Tensor wanted = convert(tensor, at::kDouble);
    const Tensor lost = wanted.masked_select(convert(converted, at::kDouble) != wanted);
    if (lost.numel() > 0) fail("{} does not fit {}", lost[0].item<double>(), name_of(to));
  } else if (bit_width(converted.scalar_type()) < 8) {
    // float4 and float6 have neither infinity nor NaN, and always saturate.
    const Tensor wanted = convert(tensor, at::kDouble);
    const double largest = to_double(convert(at::scalar_tensor(HUGE_VAL, at::kDouble), dtype_of(to)));
    const Tensor lost = wanted.masked_select(~(wanted.abs() <= largest));
    if (lost.numel() > 0) fail("{} is beyond the range of {}", lost[0].item<double>(), name_of(to));
  } else if (converted.is_floating_point() && to != element_type_of(tensor.scalar_type())) {
    const Tensor wanted = convert(tensor, at::kDouble);
    const Tensor unsaturated = convert(convert(tensor, dtype_of(to), {.saturate = false}), at::kDouble);
    const Tensor lost = wanted.masked_select(wanted.isfinite() & ~unsaturated.isfinite());
    if (lost.numel() > 0) fail("{} is beyond the range of {}", lost[0].item<double>(), name_of(to));
  }
  return converted;
}

std::vector<fs::path> numbered_files(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> files;
  while (true) {
    fs::path next = folder / text("{}_{}.pb", prefix, files.size());
    if (!fs::exists(next)) return files;
    files.push_back(std::move(next));
  }
}

Feeds load_input_folder(const fs::path& folder, const Session& session) {
  std::vector<ValueInfo> known = session.inputs();
  known.insert(known.end(), session.optional_inputs().begin(), session.optional_inputs().end());
  const std::vector<fs::path> files = numbered_files(folder, "input");
  Feeds feeds;
  for (size_t i = 0; i < files.size(); ++i) {
    const auto named = std::ranges::find(known, proto_value_name(files[i]), &ValueInfo::name);
    require(named != known.end() || i < session.inputs().size(), "the model has no input for '{}'", files[i].string());
    const ValueInfo& input = named != known.end() ? *named : known[i];
    feeds[input.name] = load_proto_value(files[i], input.type).value;
  }
  return feeds;
}

std::string extension_of(const fs::path& path) { return absl::AsciiStrToLower(path.extension().string()); }

}  // namespace rushlight
