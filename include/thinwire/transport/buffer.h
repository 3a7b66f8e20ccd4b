#pragma once

// Reference-counted byte buffers for the payloads of frames, and a pool that recycles them.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

namespace thinwire {

/// Bytes with shared ownership, so that one encoded chunk can go to many peers without a copy.
class Buffer {
 public:
  /// An empty buffer.
  Buffer() = default;
  /// Shares the `size` bytes at `bytes`, which are CUDA memory if `on_device` is set.
  Buffer(std::shared_ptr<std::byte> bytes, std::size_t size, bool on_device = false)
      : bytes_(std::move(bytes)), size_(size), on_device_(on_device) {}

  /// Allocates `size` uninitialised bytes on the host.
  static Buffer of_size(std::size_t size) {
    return {{new std::byte[size], std::default_delete<std::byte[]>()}, size};
  }

  std::byte* data() const { return bytes_.get(); }
  std::size_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {data(), size_}; }
  /// Whether the bytes are CUDA memory. Only an engine whose `BufferPool` has a `device` is given
  /// such buffers.
  bool on_device() const { return on_device_; }
  /// Returns a view of the first `size` bytes, which shares this buffer's memory.
  Buffer first(std::size_t size) const { return {bytes_, size, on_device_}; }
  /// Returns a view of all but the first `size` bytes, which shares this buffer's memory.
  Buffer after(std::size_t size) const {
    return {{bytes_, data() + size}, size_ - size, on_device_};
  }

 private:
  std::shared_ptr<std::byte> bytes_;
  std::size_t size_ = 0;
  bool on_device_ = false;
};

/// The smallest payload, in bytes, that goes to a `Carrier`. A smaller one is not worth the cost.
inline constexpr std::size_t kSmallestCarried = 4096;

/// Recycles chunk-sized buffers, which the operating system would otherwise map, fault in and unmap
/// on each use. Copies of a `BufferPool` share one pool, and buffers may outlive the pool.
class BufferPool {
 public:
  /// A pool of heap memory.
  BufferPool();
  /// A pool that first asks `source` for each chunk-sized buffer, and uses the heap if `source`
  /// returns an empty buffer.
  explicit BufferPool(std::function<Buffer(std::size_t size)> source);
  /// Returns a buffer of `size` uninitialised bytes.
  Buffer allocate(std::size_t size) const;
  /// Returns a new buffer that holds a copy of `bytes`.
  Buffer copy(std::span<const std::byte> bytes) const;

  /// The CUDA device from which the engine can send payloads of at least `kSmallestCarried` bytes,
  /// or -1 if the engine sends only host memory.
  int device = -1;

 private:
  struct FreeLists;
  std::shared_ptr<FreeLists> free_lists_;
};

}  // namespace thinwire
