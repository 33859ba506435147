// ImageDecoder, on libvips.
#include <vips/vips.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "ops/common.h"
#include "ops/families.h"

namespace rushlight::ops {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxPixels = int64_t{1} << 28;

struct Format {
  std::string_view signature;
  const char* loader;
};

// The formats that the standard lists. libvips would otherwise also open PDF, SVG and dozens more.
constexpr auto kFormats = std::to_array<Format>({
    {"\xFF\xD8\xFF"sv, "jpegload_buffer"}, {"\x89PNG"sv, "pngload_buffer"},        {"BM"sv, "magickload_buffer"},
    {"II*\0"sv, "tiffload_buffer"},        {"MM\0*"sv, "tiffload_buffer"},         {"RIFF"sv, "webpload_buffer"},
    {"\0\0\0\x0CjP"sv, "jp2kload_buffer"}, {"\xFF\x4F\xFF\x51"sv, "jp2kload_buffer"}, {"P1"sv, "ppmload_buffer"},
    {"P2"sv, "ppmload_buffer"},            {"P3"sv, "ppmload_buffer"},             {"P4"sv, "ppmload_buffer"},
    {"P5"sv, "ppmload_buffer"},            {"P6"sv, "ppmload_buffer"},
});

template <class T, void (*kRelease)(void*)>
using Owned = std::unique_ptr<T, decltype([](T* object) { kRelease(object); })>;
using Image = Owned<VipsImage, g_object_unref>;

// [height, width, 3] in RGB order; undefined if the bytes are no image in one of the formats.
Tensor decode_rgb(std::string_view bytes) {
  static std::once_flag started;
  std::call_once(started, [] { require(VIPS_INIT("rushlight") == 0, "libvips did not start"); });
  const auto* format = std::ranges::find_if(kFormats, [&](const Format& known) { return bytes.starts_with(known.signature); });
  if (format == kFormats.end()) return {};
  // libvips caches operations, and so may hold the bytes after this call.
  VipsBlob* blob = vips_blob_copy(bytes.data(), bytes.size());
  VipsImage* result = nullptr;
  vips_call(format->loader, blob, &result, "fail_on", VIPS_FAIL_ON_TRUNCATED, nullptr);
  vips_area_unref(VIPS_AREA(blob));
  const Image loaded(std::exchange(result, nullptr));
  if (loaded && int64_t{loaded->Xsize} * loaded->Ysize <= kMaxPixels) vips_colourspace(loaded.get(), &result, VIPS_INTERPRETATION_sRGB, nullptr);
  const Image colour(result);
  size_t size = 0;
  const Owned<void, g_free> pixels(colour && colour->BandFmt == VIPS_FORMAT_UCHAR ? vips_image_write_to_memory(colour.get(), &size) : nullptr);
  vips_error_clear();
  if (!pixels) return {};
  return at::from_blob(pixels.get(), {colour->Ysize, colour->Xsize, colour->Bands}, at::kByte).narrow(2, 0, 3).clone(at::MemoryFormat::Contiguous);
}

Kernel image_decoder(const Node& node) {
  return [format = node.choice("pixel_format", {"RGB", "BGR", "Grayscale"})](const Tensor& encoded) {
    require(encoded.scalar_type() == at::kByte && encoded.dim() == 1, "the input must be the uint8 bytes of a file");
    const Tensor bytes = encoded.cpu().contiguous();
    const Tensor rgb = decode_rgb({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
    // The standard asks for an empty result, not an error.
    if (!rgb.defined()) return at::empty({0, 0, format == 2 ? 1 : 3}, encoded.options());
    if (format < 2) return (format == 0 ? rgb : rgb.flip(2)).to(encoded.device());
    // ITU-R 601 luma, in 16-bit fixed point.
    const Tensor luma = (rgb.to(at::kLong) * int_tensor({19595, 38470, 7471})).sum(2, true);
    return (luma + 0x8000).floor_divide(0x10000).to(encoded.options());
  };
}

}  // namespace

void add_image_ops(Registry& ops) { ops.add("ImageDecoder", 20, image_decoder).depends_on(Dependence::kInputValues); }

}  // namespace rushlight::ops
