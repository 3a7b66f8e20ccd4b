#pragma once

#include <deque>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Counts the frames for one peer of a transport that sits on top of another.
class SendCounter {
 public:
  /// A frame has left once the transport below has sent all that it now has, and `transfers` more
  /// have ended elsewhere.
  void queue(const Frame& frame, const Transport::Counters& below, std::uint64_t transfers = 0) {
    queued_ += size_of(frame);
    pending_.push_back({queued_, below.queued, transfers});
  }
  void deliver(const Frame& frame) { delivered_ += size_of(frame); }

  /// `taken` is how much of what came in below was whole frames. The rest shows as received too, so
  /// that a slow frame counts as progress.
  Transport::Counters counters(const Transport::Counters& below, std::uint64_t taken,
                               std::uint64_t transfers = 0) {
    while (!pending_.empty() && pending_.front().below <= below.sent &&
           pending_.front().transfers <= transfers) {
      sent_ = pending_.front().end;
      pending_.pop_front();
    }
    return {queued_, sent_, delivered_ + (below.received - taken), below.heard};
  }

  static std::uint64_t size_of(const Frame& frame) { return Frame::kOverhead + frame.body.size(); }

 private:
  struct Pending {
    std::uint64_t end;
    std::uint64_t below;
    std::uint64_t transfers;
  };

  std::deque<Pending> pending_;
  std::uint64_t queued_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t delivered_ = 0;
};

}  // namespace thinwire
