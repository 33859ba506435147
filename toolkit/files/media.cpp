#include "toolkit/files/media.h"

#include <ATen/ATen.h>
#include <utf8proc.h>

#include "rushlight/session.h"
#include "support/text.h"

namespace rushlight {

Value parse_lines(std::string_view content, const Type& declared) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (content.starts_with(kByteOrderMark)) content.remove_prefix(kByteOrderMark.size());
  Strings lines;
  while (!content.empty()) {
    std::string_view line = content.substr(0, content.find('\n'));
    content.remove_prefix(std::min(line.size() + 1, content.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(line.data());
    require(utf8proc_decompose(bytes, std::ssize(line), nullptr, 0, UTF8PROC_STABLE) >= 0, "line {} is not valid UTF-8",
            lines.items.size() + 1);
    lines.items.emplace_back(line);
  }
  const size_t rank = declared.shape ? declared.shape->size() : 1;
  if (rank == 0 && lines.items.size() == 1) return lines;
  // The lines go along the first axis that is not fixed at 1.
  lines.shape.assign(std::max<size_t>(rank, 1), 1);
  size_t axis = 0;
  while (axis + 1 < rank && (*declared.shape)[axis].size == 1) ++axis;
  lines.shape[axis] = std::ssize(lines.items);
  return lines;
}

Value parse_image(std::string_view content, const Type& declared) {
  const Tensor bytes = at::empty({std::ssize(content)}, at::kByte);
  content.copy(static_cast<char*>(bytes.data_ptr()), content.size());
  const std::vector<Dimension> shape = declared.shape.value_or(std::vector<Dimension>(1));
  if (declared.element == ElementType::kUInt8 && shape.size() == 1) return bytes;

  const auto is_channels = [&](size_t from_back, int64_t count) {
    return (shape.size() == 3 || shape.size() == 4) && shape[shape.size() - from_back].size == count;
  };
  const int64_t channels = is_channels(3, 3) || is_channels(1, 3) ? 3 : 1;
  const Model decoder = Model::parse(text(R"(<ir_version: 10, opset_import: ["" : 20]> decode (file) => (pixels) {{
    pixels = ImageDecoder <pixel_format = "{}"> (file) }})",
                                          channels == 3 ? "RGB" : "Grayscale"));
  Tensor pixels = Session(decoder).run({{"file", bytes}})[0].tensor();
  require(pixels.numel() > 0, "it is not a .npy file, and not an image that can be decoded");
  require(is_channels(3, channels) != is_channels(1, channels),
          "it is an image, but {} does not show where its channels go", describe(declared));
  if (is_channels(3, channels)) pixels = pixels.permute({2, 0, 1}).contiguous();
  return convert(shape.size() == 4 ? pixels.unsqueeze(0) : pixels, dtype_of(declared.element));
}

}  // namespace rushlight
