#pragma once

#include <memory>

#include "codec/gpu/kernels.h"

namespace thinwire::gpu {

/// A moment in a stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool passed() const = 0;
};

/// All that the library asks of CUDA. Work is ordered by its place's stream, and nothing waits for
/// a whole device. Any thread may call it, and a failure is an `Error`.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::byte* allocate(std::size_t size, Place place) = 0;
  virtual void free(std::byte* memory, Place place) noexcept = 0;
  /// Neither of these is ever given back, as that would wait for the device. Kernels can reach
  /// pinned memory too.
  virtual std::byte* allocate_pinned(std::size_t size, int device) = 0;
  virtual Place create_stream(int device) = 0;

  /// Whether it is a device's memory. The question is put to that of `place`.
  virtual bool is_device_memory(const std::byte* memory, Place place) = 0;
  /// In any direction. Ordinary host memory is done with when it returns.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t size, Place place) = 0;
  virtual void clear(std::byte* memory, std::size_t size, Place place) = 0;
  virtual void launch(const Kernel& kernel, std::size_t blocks, Place place) = 0;

  virtual std::unique_ptr<Event> record(Place place) = 0;
  virtual void synchronize(Place place) = 0;
};

/// Throws `std::invalid_argument` if this build has none.
Runtime& runtime();
/// For tests, before any device is used.
void replace_runtime(Runtime& replacement);

/// Null in a build without CUDA. It touches no driver.
Runtime* cuda_runtime();

}  // namespace thinwire::gpu
