#pragma once

#include <memory>
#include <optional>
#include <span>

#include "codec/gpu/runtime.h"

namespace thinwire::gpu {

using Memory = std::shared_ptr<std::byte>;

/// Memory for work on one stream. It may be dropped as soon as that work has been queued.
Memory allocate(std::size_t size, Place place);
/// From a pool. It must be kept until the copies that use it have ended.
Memory allocate_pinned(std::size_t size, int device);

/// For memory that outlives a call, and so belongs to no caller's stream.
Place housekeeping(int device);

/// Both return once the host's side is done with.
Memory upload(std::span<const std::byte> bytes, Place place);
void download(std::span<std::byte> to, const std::byte* from, Place place);

/// For destructors. If the device has failed, its operation has already said so.
void wait_quietly(Place place) noexcept;

/// A few numbers for kernels to leave their findings in, which start as zeros.
class Report {
 public:
  struct Findings {
    std::uint64_t checksum;
    std::uint32_t trouble;
  };

  explicit Report(Place place);

  Findings* on_device() const { return reinterpret_cast<Findings*>(memory_.get()); }
  /// Waits for the stream.
  Findings read() const;

 private:
  Place place_;
  Memory memory_;
};

/// A stream of high priority that is nobody else's for a while.
class Session {
 public:
  explicit Session(int device);
  /// Waits for its work.
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  Place place() const { return place_; }

 private:
  Place place_;
};

/// A tensor on a device, as a plain array there or on the host. It is a copy only where need be.
class Staged {
 public:
  /// Copies go on the stream of `work`.
  Staged(TensorView tensor, bool on_host, Place work);

  const TensorView& view() const { return view_; }
  bool is_copy() const { return packed_ || host_; }
  /// Fills the view from the tensor, and the other way round. On the host, it is then free for use.
  void fetch() const;
  void deliver() const;

 private:
  void repack(bool to_packed) const;

  TensorView tensor_;
  Place work_;
  Memory packed_;
  std::shared_ptr<std::byte[]> host_;
  TensorView view_;
};

}  // namespace thinwire::gpu
