#pragma once

// The table of remote calls in flight, which both RPC layers use.

#include <map>
#include <vector>

#include "thinwire/core/event_loop.h"

namespace thinwire {

/// The requests that await a response, by the id that the response will carry. `RpcService` and the
/// swarm's RPC layer deliver messages in different ways, but both keep their calls here.
template <class Callback>
class PendingCalls {
 public:
  struct Call {
    int peer;      ///< The rank or connection that must respond.
    Duration due;  ///< When the response is due, on the event loop's clock.
    Callback done;
    std::uint64_t caller = 0;  ///< Who made the call, in a layer that has several callers.
  };

  /// Returns the call's id.
  std::uint64_t add(Call call) { return calls_.emplace(next_id_++, std::move(call)).first->first; }

  /// Null if the call has ended, or was made to another peer.
  const Call* find(std::uint64_t id, int peer) const {
    const auto found = calls_.find(id);
    return found != calls_.end() && found->second.peer == peer ? &found->second : nullptr;
  }

  /// Removes and returns the call `id`, which must be pending.
  Call take(std::uint64_t id) { return std::move(calls_.extract(id).mapped()); }

  /// Removes the calls that satisfy `predicate`, oldest first, and passes each to `on_removed`,
  /// which may add or remove other calls.
  void end_if(const auto& predicate, const auto& on_removed) {
    std::vector<std::uint64_t> ids;
    for (const auto& [id, call] : calls_) {
      if (predicate(call)) ids.push_back(id);
    }
    for (const std::uint64_t id : ids) {
      if (calls_.contains(id)) on_removed(take(id));
    }
  }

  const std::map<std::uint64_t, Call>& all() const { return calls_; }

 private:
  std::map<std::uint64_t, Call> calls_;
  std::uint64_t next_id_ = 0;
};

}  // namespace thinwire
