#include "codec/gpu/memory.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "core/bytes.h"
#include "thinwire/codec/gpu.h"

namespace thinwire {

bool has_cuda() { return gpu::cuda_runtime() != nullptr; }

gpu::Memory allocate_on_device(std::size_t size, int device) {
  const Place place = gpu::internal_stream(device);
  gpu::Memory memory = gpu::allocate(size, place);
  gpu::runtime().clear(memory.get(), size, place);
  gpu::runtime().synchronize(place);
  return memory;
}

namespace gpu {
namespace {

std::atomic<Runtime*> runtime_override = nullptr;

// A thread-safe pool of resources that are costly to create, and that are never returned to CUDA.
template <class Key, class Item>
class ResourcePool {
 public:
  // The pool is never destroyed, because an operation may still be running when main returns.
  static ResourcePool& instance() {
    static auto* const pool = new ResourcePool;
    return *pool;
  }

  template <class Make>
  Item acquire(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    std::vector<Item>& items = idle_[key];
    if (items.empty()) {
      lock.unlock();
      return make();
    }
    const Item item = items.back();
    items.pop_back();
    return item;
  }

  void release(const Key& key, Item item) {
    const std::lock_guard lock(mutex_);
    idle_[key].push_back(item);
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::vector<Item>> idle_;
};

using StreamPool = ResourcePool<int, Place>;
using PinnedMemoryPool = ResourcePool<std::size_t, std::byte*>;

}  // namespace

Runtime& runtime() {
  if (Runtime* const chosen = runtime_override ? runtime_override.load() : cuda_runtime())
    return *chosen;
  throw std::invalid_argument(
      "this Thinwire was built without CUDA: build it again with nvcc on the path, or move the "
      "tensor to the CPU");
}

void replace_runtime(Runtime& replacement) { runtime_override = &replacement; }

Memory allocate(std::size_t size, Place place) {
  return {runtime().allocate(std::max<std::size_t>(size, 1), place),
          [place](std::byte* memory) { runtime().free(memory, place); }};
}

Memory allocate_pinned(std::size_t size, int device) {
  const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(size, 4096));
  return {
      PinnedMemoryPool::instance().acquire(
          capacity, [&] { return runtime().allocate_pinned(capacity, device); }),
      [capacity](std::byte* memory) { PinnedMemoryPool::instance().release(capacity, memory); }};
}

Place internal_stream(int device) {
  static std::mutex mutex;
  static auto& streams = *new std::map<int, Place>;
  const std::lock_guard lock(mutex);
  const auto found = streams.find(device);
  return found != streams.end() ? found->second : streams[device] = runtime().create_stream(device);
}

Memory upload(std::span<const std::byte> bytes, Place place) {
  Memory memory = allocate(bytes.size(), place);
  runtime().copy(memory.get(), bytes.data(), bytes.size(), place);
  return memory;
}

void download(std::span<std::byte> to, const std::byte* from, Place place) {
  runtime().copy(to.data(), from, to.size(), place);
  runtime().synchronize(place);
}

void wait_quietly(Place place) noexcept {
  try {
    runtime().synchronize(place);
  } catch (const std::exception&) {
    return;
  }
}

StatusBuffer::StatusBuffer(Place place)
    : place_(place), memory_(allocate(sizeof(KernelStatus), place)) {
  runtime().clear(memory_.get(), sizeof(KernelStatus), place);
}

StatusBuffer::KernelStatus StatusBuffer::read() const {
  KernelStatus status{};
  download(std::as_writable_bytes(std::span(&status, 1)), memory_.get(), place_);
  return status;
}

StreamLease::StreamLease(int device)
    : place_(StreamPool::instance().acquire(device,
                                            [&] { return runtime().create_stream(device); })) {}

StreamLease::~StreamLease() {
  wait_quietly(place_);
  StreamPool::instance().release(place_.device, place_);
}

StagedTensor::StagedTensor(TensorView tensor, bool on_host, Place place)
    : tensor_(std::move(tensor)), place_(place), view_(tensor_.at(place)) {
  if (!tensor_.contiguous()) {
    packed_ = allocate(tensor_.size_bytes(), place);
    view_ = TensorView(packed_.get(), tensor_.dtype(), tensor_.shape()).at(place);
  }
  if (on_host) {
    host_ = std::make_unique_for_overwrite<std::byte[]>(tensor_.size_bytes());
    view_ = TensorView(host_.get(), tensor_.dtype(), tensor_.shape());
  }
}

void StagedTensor::fetch() const {
  if (packed_) repack(/*to_packed=*/true);
  if (host_)
    download({host_.get(), tensor_.size_bytes()}, packed_ ? packed_.get() : tensor_.data(), place_);
}

void StagedTensor::deliver() const {
  if (host_)
    runtime().copy(packed_ ? packed_.get() : tensor_.data(), host_.get(), tensor_.size_bytes(),
                   place_);
  if (packed_) repack(/*to_packed=*/false);
}

void StagedTensor::repack(bool to_packed) const {
  Repack kernel{tensor_.data(),  packed_.get(),
                tensor_.count(), static_cast<int>(item_size(tensor_.dtype())),
                to_packed,       static_cast<int>(tensor_.shape().size())};
  std::ranges::copy(tensor_.shape(), kernel.shape);
  std::ranges::copy(tensor_.strides(), kernel.strides);
  runtime().launch(kernel, ceil_div(kernel.count, Repack::kThreads), place_);
}

}  // namespace gpu
}  // namespace thinwire
