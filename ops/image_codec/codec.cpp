#include "ops/image_codec/codec.h"

#include <MagickWand/MagickWand.h>
#include <vips/vips.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxPixels = int64_t{1} << 28;

struct Format {
  std::string_view signature;
  const char* loader;
};

// The formats that the standard lists. These libraries would otherwise also open PDF, SVG and dozens more.
constexpr auto kVipsFormats = std::to_array<Format>({
    {"\xFF\xD8\xFF"sv, "jpegload_buffer"},
    {"\x89PNG"sv, "pngload_buffer"},
    {"II*\0"sv, "tiffload_buffer"},
    {"MM\0*"sv, "tiffload_buffer"},
    {"II+\0"sv, "tiffload_buffer"},
    {"MM\0+"sv, "tiffload_buffer"},
    {"RIFF"sv, "webpload_buffer"},
    {"\0\0\0\x0CjP"sv, "jp2kload_buffer"},
    {"\xFF\x4F\xFF\x51"sv, "jp2kload_buffer"},
});
// libvips misreads these when a level has other than 8 or 16 bits, by itself and through its bridge to ImageMagick.
constexpr auto kMagickFormats = std::to_array<Format>(
    {{"BM", "BMP"}, {"P1", "PBM"}, {"P2", "PGM"}, {"P3", "PPM"}, {"P4", "PBM"}, {"P5", "PGM"}, {"P6", "PPM"}});

const char* loader_for(std::string_view content, std::span<const Format> formats) {
  const auto found = std::ranges::find_if(formats, [&](const Format& f) { return content.starts_with(f.signature); });
  return found == formats.end() ? nullptr : found->loader;
}

template <class T, auto kRelease>
using Owned = std::unique_ptr<T, decltype([](T* object) { kRelease(object); })>;
using Image = Owned<VipsImage, g_object_unref>;

// The caller reports a damaged file, in one message.
bool start_quietly() {
  g_log_set_handler("VIPS", G_LOG_LEVEL_WARNING, [](const char*, GLogLevelFlags, const char*, void*) {}, nullptr);
  return VIPS_INIT("rushlight") == 0;
}

// Without a colour profile, as Pillow, OpenCV and torchvision do it: a primary is what its ink and the black leave.
// libvips would apply a printer's profile, which gives other colours than models were trained on.
void take_cmyk(VipsImage* inks, RushlightTakePixels take, void* context) {
  VipsImage* result = nullptr;
  vips_cast_uchar(inks, &result, "shift", true, nullptr);
  const Image bytes(result);
  size_t size = 0;
  const Owned<void, g_free> memory(bytes ? vips_image_write_to_memory(bytes.get(), &size) : nullptr);
  if (!memory) return;
  auto* pixels = static_cast<uint8_t*>(memory.get());
  for (uint8_t* pixel = pixels; pixel < pixels + size; pixel += inks->Bands) {
    for (int i = 0; i < 3; ++i) pixel[i] = static_cast<uint8_t>(((255 - pixel[i]) * (255 - pixel[3]) + 127) / 255);
  }
  take(context, pixels, inks->Ysize, inks->Xsize, inks->Bands);
}

void take_other(VipsImage* image, RushlightTakePixels take, void* context) {
  VipsImage* result = nullptr;
  vips_colourspace(image, &result, VIPS_INTERPRETATION_sRGB, nullptr);
  const Image colour(result);
  if (!colour || colour->BandFmt != VIPS_FORMAT_UCHAR || colour->Bands < 3) return;
  size_t size = 0;
  const Owned<void, g_free> pixels(vips_image_write_to_memory(colour.get(), &size));
  if (pixels) take(context, static_cast<const uint8_t*>(pixels.get()), colour->Ysize, colour->Xsize, colour->Bands);
}

void decode_by_vips(std::string_view content, const char* loader, RushlightTakePixels take, void* context) {
  static const bool kStarted = start_quietly();
  if (!kStarted) return;
  // libvips caches operations, and so may hold the bytes after this call.
  VipsBlob* blob = vips_blob_copy(content.data(), content.size());
  VipsImage* result = nullptr;
  vips_call(loader, blob, &result, "fail_on", VIPS_FAIL_ON_TRUNCATED, nullptr);
  vips_area_unref(&blob->area);
  const Image loaded(result);
  if (loaded && int64_t{loaded->Xsize} * loaded->Ysize <= kMaxPixels) {
    const bool is_cmyk = loaded->Type == VIPS_INTERPRETATION_CMYK && loaded->Bands >= 4;
    (is_cmyk ? take_cmyk : take_other)(loaded.get(), take, context);
  }
  vips_error_clear();
}

void decode_by_magick(std::string_view content, const char* loader, RushlightTakePixels take, void* context) {
  static std::once_flag started;
  std::call_once(started, MagickWandGenesis);
  const auto open = [&](const auto& read) {
    Owned<MagickWand, DestroyMagickWand> wand(NewMagickWand());
    MagickSetFormat(wand.get(), loader);
    const bool is_whole = read(wand.get(), content.data(), content.size()) == MagickTrue &&
                          MagickGetExceptionType(wand.get()) < ErrorException;
    if (!is_whole) wand.reset();
    if (wand) MagickSetFirstIterator(wand.get());
    return wand;
  };
  const auto header = open(MagickPingImageBlob);
  if (!header) return;
  const size_t width = MagickGetImageWidth(header.get());
  const size_t height = MagickGetImageHeight(header.get());
  if (width == 0 || height > kMaxPixels / width) return;
  const auto image = open(MagickReadImageBlob);
  if (!image) return;
  std::vector<uint8_t> pixels(height * width * 3);
  if (MagickExportImagePixels(image.get(), 0, 0, width, height, "RGB", CharPixel, pixels.data()) == MagickTrue)
    take(context, pixels.data(), static_cast<int64_t>(height), static_cast<int64_t>(width), 3);
}

}  // namespace

void rushlight_decode_image(const char* bytes, size_t size, RushlightTakePixels take, void* context) {
  const std::string_view content(bytes, size);
  if (const char* loader = loader_for(content, kVipsFormats)) decode_by_vips(content, loader, take, context);
  if (const char* loader = loader_for(content, kMagickFormats)) decode_by_magick(content, loader, take, context);
}
