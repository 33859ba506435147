// Reads any bytes as each kind of value file. The only allowed failure is rushlight::Error.
#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ranges>

#include "rushlight/display.h"
#include "rushlight/files.h"
#include "rushlight/memory.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

void attempt(const std::function<Value()>& read) {
  try {
    preview(read());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

Value all_of(const Feeds& feeds) {
  const auto values = std::views::values(feeds);
  return Sequence{{values.begin(), values.end()}};
}

// A file in memory that holds the bytes.
std::filesystem::path file_of(std::string_view bytes) {
  static const int kFile = memfd_create("value", 0);
  require(ftruncate(kFile, 0) == 0 && pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "cannot write");
  return text("/proc/self/fd/{}", kFile);
}

}  // namespace
}  // namespace rushlight

extern "C" RUSHLIGHT_API int LLVMFuzzerInitialize(int* /*count*/, char*** /*words*/) {
  at::set_num_threads(1);
  rushlight::limit_libtorch_allocations();
  return 0;
}

extern "C" RUSHLIGHT_API int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace rushlight;
  using Kind = Type::Kind;
  const std::string_view bytes(data, size);
  const auto path = file_of(bytes);
  const Type tensor{Kind::kTensor, static_cast<ElementType>(size % 27)};
  attempt([&] { return parse_npy(bytes); });
  attempt([&] { return all_of(load_npz(path)); });
  attempt([&] { return all_of(load_polygraphy(path)); });
  attempt([&] { return load_value(path, {Kind::kTensor, ElementType::kString}); });
  for (const Kind kind : {Kind::kTensor, Kind::kSequence, Kind::kMap, Kind::kOptional}) {
    const Type type = kind == Kind::kTensor
                          ? tensor
                          : Type{kind, size % 2 == 0 ? ElementType::kString : ElementType::kInt64, {}, {tensor}};
    attempt([&] { return load_proto_value(path, type).value; });
    attempt([&] { return parse_literal(bytes, type); });
  }
  return 0;
}
