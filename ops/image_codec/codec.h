// The image decoder is a module of its own, loaded when it is first needed: libvips brings some seventy
// libraries, which would add a fifth to the start-up time and memory of every other run.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

/// Given 8-bit pixels whose first three channels are red, green and blue.
using RushlightTakePixels = void (*)(void* context, const uint8_t* pixels, int64_t height, int64_t width,
                                     int64_t channels);

/// Calls `take` if the bytes are an image in one of the formats that ONNX lists.
[[gnu::visibility("default")]] void rushlight_decode_image(const char* bytes, size_t size, RushlightTakePixels take,
                                                           void* context);
}
