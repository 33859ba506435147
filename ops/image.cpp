// The standard's ImageDecoder, and DecodeImage of onnxruntime-extensions.
#include <dlfcn.h>

#include "ops/contrib/common.h"
#include "ops/families.h"
#include "ops/image_codec/codec.h"

namespace rushlight::ops {
namespace {

// [height, width, 3] in RGB order; undefined if the bytes are no image in one of the formats.
Tensor decode_rgb(const Tensor& encoded) {
  require(encoded.scalar_type() == at::kByte && encoded.dim() == 1, "the input must be the uint8 bytes of a file");
  const Tensor bytes = encoded.contiguous();
  static const auto kDecode = [] {
    void* module = dlopen(RUSHLIGHT_IMAGE_CODEC, RTLD_NOW);
    if (!module) fail("cannot load the image decoder: {}", dlerror());
    return reinterpret_cast<decltype(&rushlight_decode_image)>(dlsym(module, "rushlight_decode_image"));
  }();
  Tensor rgb;
  const auto take = [](void* result, const uint8_t* pixels, int64_t height, int64_t width, int64_t channels) {
    const Tensor all = at::from_blob(const_cast<uint8_t*>(pixels), {height, width, channels}, at::kByte);
    *static_cast<Tensor*>(result) = all.narrow(2, 0, 3).clone(at::MemoryFormat::Contiguous);
  };
  kDecode(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), take, &rgb);
  return rgb;
}

Kernel image_decoder(const Node& node) {
  return [format = node.choice("pixel_format", {"RGB", "BGR", "Grayscale"})](const Tensor& encoded) {
    const Tensor rgb = decode_rgb(encoded);
    // The standard asks for an empty result, not an error.
    if (!rgb.defined()) return at::empty({0, 0, format == 2 ? 1 : 3}, encoded.options());
    if (format < 2) return format == 0 ? rgb : rgb.flip(2);
    // ITU-R 601 luma, in 16-bit fixed point.
    const Tensor luma = (rgb.to(at::kLong) * int_tensor({19595, 38470, 7471})).sum(2, true);
    return (luma + 0x8000).floor_divide(0x10000).to(encoded.options());
  };
}

Kernel decode_image(const Node& node) {
  return [is_rgb = node.attributes.contains("color_space") &&
                   node.choice("color_space", {"bgr", "rgb"}) == 1](const Tensor& encoded) {
    const Tensor rgb = decode_rgb(encoded);
    require(rgb.defined(), "the input is not an image, or is a damaged one");
    return is_rgb ? rgb : rgb.flip(2);
  };
}

}  // namespace

void add_image_ops(Registry& ops) {
  ops.add("ImageDecoder", 20, image_decoder).depends_on(Dependence::kInputValues).runs_on(Placement::kHost);
  contrib::add(ops, "DecodeImage", decode_image);
}

}  // namespace rushlight::ops
