#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <set>

#include "codec/gpu/kernels/all.h"
#include "codec/gpu/runtime.h"

namespace thinwire::gpu {
namespace {

// Two thread blocks of the step kernel share a multiprocessor, so that one computes while the other
// waits for memory. With code for "topk", it needs all the registers.
template <class Arguments>
constexpr int blocks_at_once() {
  if constexpr (std::is_base_of_v<Steps, Arguments>) return Arguments::knows(Family::kTopK) ? 1 : 2;
  return 1;
}

template <class Arguments>
__global__ __launch_bounds__(Arguments::kThreads, blocks_at_once<Arguments>()) void entry(
    const __grid_constant__ Arguments arguments) {
  __shared__ MemoryOf<Arguments> memory;
  run(arguments, memory);
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that a failure that has passed is not reported again.
  throw Error(cat("CUDA failed: ", cudaGetErrorString(status)));
}

cudaStream_t stream_of(Place place) { return static_cast<cudaStream_t>(place.stream); }

// Makes a device the thread's for a scope. A thread that had none keeps it: going "back" to device
// 0 would make a context there, at the cost of much of its memory.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int current = 0;
    check(cudaGetDevice(&current));
    if (current != device && has_context()) before_ = current;
    check(cudaSetDevice(device));
  }
  ~OnDevice() {
    if (before_ >= 0) cudaSetDevice(before_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  // The driver is looked up, and not linked, so that the library loads without one.
  static bool has_context() {
    static const auto get_current = [] {
      void* function = nullptr;
      check(
          cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault));
      return reinterpret_cast<int (*)(void**)>(function);
    }();
    void* context = nullptr;
    return get_current == nullptr || (get_current(&context) == 0 && context != nullptr);
  }

  int before_ = -1;
};

class CudaEvent final : public Event {
 public:
  CudaEvent() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  ~CudaEvent() override { cudaEventDestroy(event_); }

  void record(Place place) {
    device_ = place.device;
    check(cudaEventRecord(event_, stream_of(place)));
  }

  bool passed() const override {
    const OnDevice scope(device_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return cudaGetLastError(), false;
    check(status);
    return true;
  }

 private:
  cudaEvent_t event_ = nullptr;
  int device_ = 0;
};

class Cuda final : public Runtime {
 public:
  std::byte* allocate(std::size_t size, Place place) override {
    const OnDevice scope(place.device);
    void* memory = nullptr;
    check(cudaMallocFromPoolAsync(&memory, size, pool_of(place.device), stream_of(place)));
    return static_cast<std::byte*>(memory);
  }

  void free(std::byte* memory, Place place) noexcept override {
    try {
      const OnDevice scope(place.device);
      check(cudaFreeAsync(memory, stream_of(place)));
    } catch (const Error&) {
      // The device has failed, or the process is ending.
    }
  }

  std::byte* allocate_pinned(std::size_t size, int device) override {
    const OnDevice scope(device);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, size, cudaHostAllocPortable));
    return static_cast<std::byte*>(memory);
  }

  Place create_stream(int device) override {
    const OnDevice scope(device);
    if (const std::lock_guard lock(mutex_); loaded_.insert(device).second)
      load(static_cast<const Kernel*>(nullptr));
    int least = 0;
    int greatest = 0;
    cudaStream_t stream = nullptr;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest));
    return {device, stream};
  }

  bool is_device_memory(const std::byte* memory, Place place) override {
    const OnDevice scope(place.device);
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, memory));
    return attributes.type == cudaMemoryTypeDevice;
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size, Place place) override {
    if (size == 0) return;
    const OnDevice scope(place.device);
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_of(place)));
  }

  void clear(std::byte* memory, std::size_t size, Place place) override {
    const OnDevice scope(place.device);
    check(cudaMemsetAsync(memory, 0, size, stream_of(place)));
  }

  void launch(const Kernel& kernel, std::size_t blocks, Place place) override {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) throw Error("the tensor is too large for one kernel");
    const OnDevice scope(place.device);
    std::visit(Launch{static_cast<unsigned>(blocks), stream_of(place)}, kernel);
    check(cudaGetLastError());
  }

  std::unique_ptr<Event> record(Place place) override {
    const OnDevice scope(place.device);
    auto event = std::make_unique<CudaEvent>();
    event->record(place);
    return event;
  }

  void synchronize(Place place) override {
    const OnDevice scope(place.device);
    check(cudaStreamSynchronize(stream_of(place)));
  }

 private:
  struct Launch {
    template <class Arguments>
    void operator()(const Arguments& arguments) const {
      entry<<<blocks, Arguments::kThreads, 0, stream>>>(arguments);
    }

    unsigned blocks;
    cudaStream_t stream;
  };

  // Loading a kernel may wait for the whole device. So it is done with the first stream, on a
  // caller's thread, and not at a first launch by a group's, which has heartbeats to answer.
  template <class... Arguments>
  static void load(const std::variant<Arguments...>* /*kernels*/) {
    cudaFuncAttributes unused{};
    (check(cudaFuncGetAttributes(&unused, entry<Arguments>)), ...);
  }

  cudaMemPool_t pool_of(int device) {
    const std::lock_guard lock(mutex_);
    cudaMemPool_t& pool = pools_[device];
    if (pool != nullptr) return pool;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    check(cudaMemPoolCreate(&pool, &properties));
    // The threshold counts memory in use, so any lower one would be passed by the residuals alone,
    // and each chunk's buffer would then be mapped afresh.
    std::uint64_t keep_all = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    // Memory that another stream has yet to free must not make ours wait for that stream.
    int no = 0;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &no));
    return pool;
  }

  std::mutex mutex_;
  std::map<int, cudaMemPool_t> pools_;
  std::set<int> loaded_;
};

}  // namespace

Runtime* cuda_runtime() {
  static Runtime* const cuda = new Cuda;  // An operation may still be running when main returns.
  return cuda;
}

}  // namespace thinwire::gpu
