#pragma once

// Delay-based flow control for the sender of an averaging round.

#include <algorithm>

#include "thinwire/core/future.h"

namespace thinwire::p2p {

/// Limits the bytes that a sender has in flight, summed over all reducers. The window is just large
/// enough to keep a high-latency link full. TCP shares a link unevenly, so with deeper queues one
/// reducer's parts would fall behind and finish the round alone, while the other links are idle.
class SendWindow {
 public:
  /// A round that measures bandwidth starts with a large window, so that a fast link shows its
  /// speed before a slow link sets the pace.
  explicit SendWindow(bool measuring) : bytes_(measuring ? 8 * kMinBytes : kMinBytes) {}

  std::size_t bytes() const { return bytes_; }

  /// Shrinks the window if the reply's latency shows queueing, and otherwise grows it.
  void on_reply(std::size_t part_bytes, Duration latency) {
    min_latency_ = std::min(min_latency_, latency);
    const bool queued = latency > min_latency_ * 3 / 2 + kSlack;
    bytes_ = queued ? bytes_ - std::min(part_bytes / 2, bytes_) : bytes_ + part_bytes;
    bytes_ = std::clamp(bytes_, kMinBytes, kMaxBytes);
  }

 private:
  static constexpr Duration kSlack = std::chrono::milliseconds(15);
  static constexpr std::size_t kMinBytes = std::size_t{1} << 20;
  static constexpr std::size_t kMaxBytes = std::size_t{64} << 20;  ///< Bounds the reducers' memory.

  std::size_t bytes_;
  Duration min_latency_ = std::chrono::hours(1);
};

}  // namespace thinwire::p2p
