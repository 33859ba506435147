#include <algorithm>
#include <array>

#include "rushlight/files.h"

namespace rushlight {

std::optional<std::string_view> mistaken_kind(std::string_view start) {
  using namespace std::string_view_literals;
  start = start.substr(0, kSniffedBytes);
  if (start.empty()) return "empty";
  if (start.starts_with("PK\x03\x04")) {
    if (start.contains("data.pkl")) return "a PyTorch checkpoint; torch.onnx.export makes ONNX";
    return start.contains(".npy") ? "a NumPy .npz archive" : "a zip archive";
  }
  if (start.starts_with("\x80\x02\x8a\x0a")) return "a PyTorch checkpoint; torch.onnx.export makes ONNX";
  if (start.size() > 10 && start.substr(4).starts_with("\0\0\0\0{\""sv)) return "a safetensors file of weights";
  if (start.size() > 8 && start.substr(4).starts_with("ORTM")) return "in ONNX Runtime's own .ort format";
  if (start.size() > 8 && start.substr(4).starts_with("TFL3")) return "a TensorFlow Lite model";
  if (start.starts_with("\xEF\xBB\xBF")) start.remove_prefix(3);
  const std::string_view words = start.substr(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  constexpr std::string_view kPage = "an HTML page; download the raw file instead";
  constexpr auto kOpenings = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the real file"},
      {"<!doctype html", kPage},
      {"<html", kPage},
      {"\x93NUMPY", "a NumPy array"},
      {"\x1f\x8b", "compressed with gzip"},
      {"GGUF", "a GGUF model"},
      {"\x89HDF", "an HDF5 file"},
      {"\x80\x04\x95", "a Python pickle"},
      {"\x80\x05\x95", "a Python pickle"},
  });
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const auto& [opening, kind] : kOpenings) {
    if (std::ranges::equal(words.substr(0, opening.size()), opening, {}, lower, lower)) return kind;
  }
  return std::nullopt;
}

}  // namespace rushlight
