// CUDA graphs. at::cuda::CUDAGraph is not used: while it captures, no other thread can draw random numbers on the
// device, and after a capture that fails, neither can any later one.
#include "runtime/cuda/graph.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

namespace rushlight {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

// libtorch keeps a workspace for each stream for good. Dropped, this one returns to the graph's pool. So no two graphs
// share one, and a host that clears libtorch's workspaces takes none from a graph.
void drop_cublas_workspaces(cudaStream_t stream) {
  for (auto* workspaces :
       {&at::cuda::cublas_handle_stream_to_workspace(), &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    const std::scoped_lock lock(workspaces->mutex);
    std::erase_if(workspaces->map, [&](const auto& entry) { return std::get<1>(entry.first) == stream; });
  }
}

class CudaGraph final : public DeviceGraph {
 public:
  CudaGraph() { C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph() override {
    if (executable_) C10_CUDA_IGNORE_ERROR(cudaGraphExecDestroy(executable_));
    try {
      if (has_pool_) {
        last_replay_.synchronize();
        allocator::releasePool(device_, pool_);
        allocator::emptyCache(pool_);
      }
      C10_CUDA_CHECK(cudaStreamDestroy(stream_));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // No pool can be emptied while any thread captures. libtorch frees it later, and may then need the stream.
    }
  }

  void capture(c10::function_ref<void()> work) override {
    const c10::cuda::CUDAStreamGuard switched(c10::cuda::getStreamFromExternal(stream_, device_));
    allocator::beginAllocateToPool(device_, pool_, [&](cudaStream_t stream) { return stream == stream_; });
    has_pool_ = true;
    cudaGraph_t graph = nullptr;
    const auto tidy = c10::make_scope_exit([&] {
      if (graph) C10_CUDA_IGNORE_ERROR(cudaGraphDestroy(graph));
      drop_cublas_workspaces(stream_);
      allocator::endAllocateToPool(device_, pool_);
    });
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    try {
      work();
    } catch (...) {
      C10_CUDA_IGNORE_ERROR(cudaStreamEndCapture(stream_, &graph));
      C10_CUDA_CLEAR_ERROR();
      throw;
    }
    C10_CUDA_CHECK(cudaStreamEndCapture(stream_, &graph));
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&executable_, graph));
    for (const auto& segment : allocator::snapshot(pool_).segments) reserved_bytes_ += segment.total_size;
  }

  void bypass(c10::function_ref<void()> work) override {
    const c10::cuda::CUDAStreamCaptureModeGuard may_allocate(cudaStreamCaptureModeRelaxed);
    const c10::cuda::CUDAStreamGuard switched(callers_stream_);
    work();
  }

  void replay() override {
    C10_CUDA_CHECK(cudaGraphLaunch(executable_, callers_stream_));
    last_replay_.record(callers_stream_);
  }

  size_t reserved_bytes() const override { return reserved_bytes_; }

 private:
  c10::cuda::CUDAStream callers_stream_ = c10::cuda::getCurrentCUDAStream();
  c10::DeviceIndex device_ = callers_stream_.device_index();
  c10::MempoolId_t pool_ = at::cuda::MemPool::graph_pool_handle();
  bool has_pool_ = false;
  c10::cuda::CUDAEvent last_replay_;
  // One of libtorch's streams could be some other thread's too, whose work would end up in the graph.
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
  size_t reserved_bytes_ = 0;
};

}  // namespace

GraphSupport cuda_graph_support() {
  return {[] { return std::make_unique<CudaGraph>(); },
          [] { return at::cuda::getCurrentDeviceProperties()->totalGlobalMem; }};
}

}  // namespace rushlight
