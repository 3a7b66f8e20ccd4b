#pragma once

// Byte counts for a transport that wraps another transport.

#include <deque>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Computes the `Transport::Counters` of one peer for a transport that wraps an inner transport,
/// whose own counters also cover other traffic.
class SendCounter {
 public:
  /// Records an outgoing frame. The frame counts as sent once the inner transport has sent all that
  /// it has queued by now, and the carrier has completed `transfers` sends in total.
  void queue(const Frame& frame, const Transport::Counters& inner, std::uint64_t transfers = 0) {
    queued_ += size_of(frame);
    pending_.push_back({queued_, inner.queued, transfers});
  }
  /// Records an incoming frame.
  void deliver(const Frame& frame) { delivered_ += size_of(frame); }

  /// `whole_frame_bytes` is how much of `inner.received` was whole frames. The remainder, a partial
  /// frame, also counts as received, so that a slow frame shows progress. `transfers` is how many
  /// sends the carrier has completed.
  Transport::Counters counters(const Transport::Counters& inner, std::uint64_t whole_frame_bytes,
                               std::uint64_t transfers = 0) {
    while (!pending_.empty() && pending_.front().inner_end <= inner.sent &&
           pending_.front().transfers <= transfers) {
      sent_ = pending_.front().end;
      pending_.pop_front();
    }
    return {queued_, sent_, delivered_ + (inner.received - whole_frame_bytes), inner.heard};
  }

  static std::uint64_t size_of(const Frame& frame) { return Frame::kOverhead + frame.body.size(); }

 private:
  // A frame that does not yet count as sent.
  struct Pending {
    std::uint64_t end;        // The value of `sent_` once the frame has been sent.
    std::uint64_t inner_end;  // The inner transport must have sent this many bytes.
    std::uint64_t transfers;  // The carrier must have completed this many sends.
  };

  std::deque<Pending> pending_;
  std::uint64_t queued_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t delivered_ = 0;
};

}  // namespace thinwire
