#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace thinwire {

/// Bytes with shared ownership, so that one encoded chunk can go to many peers.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<std::byte> bytes, std::size_t size, bool on_device = false)
      : bytes_(std::move(bytes)), size_(size), on_device_(on_device) {}

  /// Uninitialised.
  static Buffer of_size(std::size_t size) {
    return {{new std::byte[size], std::default_delete<std::byte[]>()}, size};
  }

  std::byte* data() const { return bytes_.get(); }
  std::size_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {data(), size_}; }
  /// Only an engine whose pool has a `device` is given such bytes.
  bool on_device() const { return on_device_; }
  /// The first `size` bytes, which share the memory.
  Buffer first(std::size_t size) const { return {bytes_, size, on_device_}; }
  /// All but the first `size`, likewise.
  Buffer after(std::size_t size) const {
    return {{bytes_, data() + size}, size_ - size, on_device_};
  }

 private:
  std::shared_ptr<std::byte> bytes_;
  std::size_t size_ = 0;
  bool on_device_ = false;
};

/// Below this many bytes, a body is not worth another engine's cost.
inline constexpr std::size_t kSmallestCarried = 4096;

/// Recycles chunk-sized buffers, which the system would otherwise map, fault in and unmap each
/// time. Copies share one pool, and buffers may outlive it.
class BufferPool {
 public:
  BufferPool();
  /// Asks `source` first for chunk-sized buffers. It may answer with an empty one.
  explicit BufferPool(std::function<Buffer(std::size_t size)> source);
  /// The bytes are uninitialised.
  Buffer allocate(std::size_t size) const;
  Buffer copy(std::span<const std::byte> bytes) const;

  /// The CUDA device from which the engine can send bodies of at least `kSmallestCarried`, or -1.
  int device = -1;

 private:
  struct Shelves;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace thinwire
