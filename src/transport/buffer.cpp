#include "thinwire/transport/buffer.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

namespace thinwire {
namespace {

constexpr std::size_t kWorthPooling = std::size_t{16} << 10;
constexpr std::size_t kMaxIdleBytes = std::size_t{32} << 20;

using Bytes = std::unique_ptr<std::byte[]>;

}  // namespace

struct BufferPool::Shelves {
  Bytes take(std::size_t capacity) {
    const std::lock_guard lock(mutex);
    auto& shelf = idle[capacity];
    if (shelf.empty()) return std::make_unique_for_overwrite<std::byte[]>(capacity);
    Bytes bytes = std::move(shelf.back());  // The last one used is the likeliest to be cached.
    shelf.pop_back();
    idle_bytes -= capacity;
    return bytes;
  }

  void give_back(Bytes bytes, std::size_t capacity) {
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

BufferPool::BufferPool() : shelves_(std::make_shared<Shelves>()) {}

BufferPool::BufferPool(std::function<Buffer(std::size_t)> source) : BufferPool() {
  shelves_->source = std::move(source);
}

Buffer BufferPool::allocate(std::size_t size) const {
  if (size < kWorthPooling) return Buffer::of_size(size);
  if (Buffer special = shelves_->source ? shelves_->source(size) : Buffer();
      special.data() != nullptr)
    return special;
  const std::size_t capacity = std::bit_ceil(size);
  const auto recycle = [shelves = shelves_, capacity](std::byte* bytes) {
    shelves->give_back(Bytes(bytes), capacity);
  };
  return {{shelves_->take(capacity).release(), recycle}, size};
}

Buffer BufferPool::copy(std::span<const std::byte> bytes) const {
  Buffer buffer = allocate(bytes.size());
  std::ranges::copy(bytes, buffer.data());
  return buffer;
}

}  // namespace thinwire
