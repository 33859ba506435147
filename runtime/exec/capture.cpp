#include "runtime/exec/capture.h"

#include <array>

#include "runtime/cuda/graph.h"

namespace rushlight {

thread_local const Capture* current_capture = nullptr;

std::shared_mutex& capture_mutex() {
  static std::shared_mutex mutex;
  return mutex;
}

GraphSupport& graph_support(c10::DeviceType type) {
  static auto supports = [] {
    std::array<GraphSupport, c10::COMPILE_TIME_MAX_DEVICE_TYPES> built_in;
#if RUSHLIGHT_WITH_CUDA_GRAPHS
    built_in[static_cast<size_t>(at::kCUDA)] = cuda_graph_support();
#endif
    return built_in;
  }();
  return supports.at(static_cast<size_t>(type));
}

}  // namespace rushlight
