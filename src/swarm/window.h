#pragma once

#include <algorithm>

#include "thinwire/core/future.h"

namespace thinwire::p2p {

/// How far a sender may be ahead of its replies, over all reducers. It keeps a long link full, and
/// little more: TCP shares a link unevenly, and with deep queues one reducer's parts fall behind
/// and end the round alone, on links that are otherwise idle.
class Window {
 public:
  /// To measure, it begins wide: a fast link can then show its speed before a slow one sets the
  /// pace.
  explicit Window(bool measuring) : bytes_(measuring ? 8 * kSmallest : kSmallest) {}

  std::size_t bytes() const { return bytes_; }

  void on_reply(std::size_t part_bytes, Duration latency) {
    shortest_ = std::min(shortest_, latency);
    const bool queued = latency > shortest_ * 3 / 2 + kSlack;
    bytes_ = queued ? bytes_ - std::min(part_bytes / 2, bytes_) : bytes_ + part_bytes;
    bytes_ = std::clamp(bytes_, kSmallest, kLargest);
  }

 private:
  static constexpr Duration kSlack = std::chrono::milliseconds(15);
  static constexpr std::size_t kSmallest = std::size_t{1} << 20;
  static constexpr std::size_t kLargest = std::size_t{64} << 20;  // It bounds reducers' memory.

  std::size_t bytes_;
  Duration shortest_ = std::chrono::hours(1);
};

}  // namespace thinwire::p2p
