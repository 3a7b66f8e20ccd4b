#include "thinwire/transport/buffer.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

namespace thinwire {
namespace {

constexpr std::size_t kMinPooledBytes = std::size_t{16} << 10;
constexpr std::size_t kMaxIdleBytes = std::size_t{32} << 20;

using Bytes = std::unique_ptr<std::byte[]>;

}  // namespace

// The idle buffers of a pool, in one list for each capacity. Capacities are powers of two.
struct BufferPool::FreeLists {
  Bytes take(std::size_t capacity) {
    const std::lock_guard lock(mutex);
    auto& list = idle[capacity];
    if (list.empty()) return std::make_unique_for_overwrite<std::byte[]>(capacity);
    Bytes bytes = std::move(list.back());  // The newest is likeliest to be cached.
    list.pop_back();
    idle_bytes -= capacity;
    return bytes;
  }

  void release(Bytes bytes, std::size_t capacity) {
    const std::lock_guard lock(mutex);
    if (idle_bytes + capacity > kMaxIdleBytes) return;
    idle[capacity].push_back(std::move(bytes));
    idle_bytes += capacity;
  }

  std::function<Buffer(std::size_t)> source;
  std::mutex mutex;
  std::map<std::size_t, std::vector<Bytes>> idle;
  std::size_t idle_bytes = 0;
};

BufferPool::BufferPool() : free_lists_(std::make_shared<FreeLists>()) {}

BufferPool::BufferPool(std::function<Buffer(std::size_t)> source) : BufferPool() {
  free_lists_->source = std::move(source);
}

Buffer BufferPool::allocate(std::size_t size) const {
  if (size < kMinPooledBytes) return Buffer::of_size(size);
  if (Buffer from_source = free_lists_->source ? free_lists_->source(size) : Buffer();
      from_source.data() != nullptr)
    return from_source;
  const std::size_t capacity = std::bit_ceil(size);
  const auto recycle = [free_lists = free_lists_, capacity](std::byte* bytes) {
    free_lists->release(Bytes(bytes), capacity);
  };
  return {{free_lists_->take(capacity).release(), recycle}, size};
}

Buffer BufferPool::copy(std::span<const std::byte> bytes) const {
  Buffer buffer = allocate(bytes.size());
  std::ranges::copy(bytes, buffer.data());
  return buffer;
}

}  // namespace thinwire
