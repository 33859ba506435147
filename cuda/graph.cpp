// at::cuda::CUDAGraph is not used: it takes over the process's random generator while it captures, and after a capture
// that fails it leaves the allocator and the generator in that state.
#include "cuda/graph.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <mutex>

namespace rushlight::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};
template <class Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// Not one of libtorch's, since those are shared: another thread's work would land in the graph.
Stream new_stream() {
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

// libtorch keeps a cuBLAS workspace for each stream for ever. This stream's lies in the graph's pool, and must go with
// it.
void forget_workspaces(cudaStream_t stream) {
  const auto forget = [&](auto& workspaces) {
    const std::scoped_lock lock(workspaces.mutex);
    std::erase_if(workspaces.map, [&](const auto& entry) { return std::get<1>(entry.first) == stream; });
  };
  forget(at::cuda::cublas_handle_stream_to_workspace());
  forget(at::cuda::cublaslt_handle_stream_to_workspace());
}

Graph capture(cudaStream_t stream, const std::function<void()>& work) {
  // The relaxed mode lets this thread and others allocate meanwhile.
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &captured);
  Graph graph(captured);
  cudaGetLastError();  // Otherwise the next kernel would report it.
  if (failure) std::rethrow_exception(failure);
  C10_CUDA_CHECK(status);
  return graph;
}

// The host memory of a copy is not the graph's to keep, and may be gone when the graph is replayed.
void refuse_host_copies(cudaGraph_t graph) {
  size_t count = 0;
  C10_CUDA_CHECK(cudaGraphGetNodes(graph, nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) C10_CUDA_CHECK(cudaGraphGetNodes(graph, nodes.data(), &count));
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type{};
    C10_CUDA_CHECK(cudaGraphNodeGetType(node, &type));
    if (type != cudaGraphNodeTypeMemcpy) continue;
    cudaMemcpy3DParms copy{};
    C10_CUDA_CHECK(cudaGraphMemcpyNodeGetParams(node, &copy));
    for (const void* address : {copy.srcPtr.ptr, copy.dstPtr.ptr}) {
      cudaPointerAttributes attributes{};
      C10_CUDA_CHECK(cudaPointerGetAttributes(&attributes, address));
      TORCH_CHECK(attributes.type == cudaMemoryTypeDevice, "the run copies to or from the host");
    }
  }
}

// Takes all that is allocated on a stream until `close`, and lends none of it to anyone else for as long as it lives.
class Pool {
 public:
  Pool(c10::DeviceIndex device, cudaStream_t stream) : device_(device) {
    allocator::beginAllocateToPool(device, id_, [stream](cudaStream_t used) { return used == stream; });
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    try {
      allocator::releasePool(device_, id_);
      allocator::emptyCache(id_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, and the memory with it.
    }
  }

  void close() const { allocator::endAllocateToPool(device_, id_); }
  size_t bytes() const {
    size_t total = 0;
    for (const auto& segment : allocator::snapshot(id_).segments) total += segment.total_size;
    return total;
  }

 private:
  c10::DeviceIndex device_;
  c10::MempoolId_t id_ = at::cuda::MemPool::graph_pool_handle();
};

class GraphRecording final : public Recording {
 public:
  GraphRecording(c10::DeviceIndex device, const std::function<void()>& work)
      : device_(device), pool_(device, stream_.get()) {
    const auto finish = c10::make_scope_exit([&] {
      forget_workspaces(stream_.get());
      pool_.close();
    });
    const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromExternal(stream_.get(), device));
    const Graph graph = capture(stream_.get(), work);
    refuse_host_copies(graph.get());
    cudaGraphExec_t executable = nullptr;
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&executable, graph.get(), 0));
    executable_.reset(executable);
  }

  void replay() const override {
    C10_CUDA_CHECK(cudaGraphLaunch(executable_.get(), c10::cuda::getCurrentCUDAStream(device_)));
  }

  size_t bytes() const override { return pool_.bytes(); }

 private:
  c10::DeviceIndex device_;
  Stream stream_ = new_stream();
  Pool pool_;
  Executable executable_;
};

}  // namespace

std::unique_ptr<Recording> capture_graph(c10::DeviceIndex device, const std::function<void()>& work) {
  return std::make_unique<GraphRecording>(device, work);
}

}  // namespace rushlight::cuda
