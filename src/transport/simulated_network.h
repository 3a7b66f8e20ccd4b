#pragma once

// The timing model that `MemoryNetwork` and `SimulatedInternet` share. Bytes queue for their link,
// occupy it for their size divided by its rate, and arrive after the link's latency.

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "thinwire/core/event_loop.h"

namespace thinwire {

/// One direction of a link, which sends first in, first out.
class LinkQueue {
 public:
  /// Returns the time at which `size` bytes, which may start at `earliest`, have all been sent. A
  /// rate of 0 is unlimited.
  Duration send(std::size_t size, double bytes_per_second, Duration earliest) {
    const double seconds = bytes_per_second > 0 ? static_cast<double>(size) / bytes_per_second : 0;
    busy_until_ = std::max(busy_until_, earliest) + Duration(std::llround(seconds * 1e9));
    return busy_until_;
  }

 private:
  Duration busy_until_{};
};

/// The base of a simulated network's state. Each pending event keeps the state alive.
struct SimulatedNetwork : std::enable_shared_from_this<SimulatedNetwork> {
  explicit SimulatedNetwork(EventLoop& loop) : loop(loop) {}

  /// Runs `event` on the event loop after `delay`.
  template <class Event>
  void after(Duration delay, Event event) {
    EventLoop::Task task = [alive = shared_from_this(), event] { event(); };
    delay > Duration() ? loop.post_after(delay, std::move(task)) : loop.post(std::move(task));
  }

  EventLoop& loop;
};

}  // namespace thinwire
