#pragma once

#include <map>
#include <vector>

#include "thinwire/core/event_loop.h"

namespace thinwire {

/// The requests that await an answer, by the id that the answer will carry. `RpcService` and the
/// swarm's `Calls` each deliver messages in their own way, and keep their calls here.
template <class Callback>
class PendingCalls {
 public:
  struct Call {
    int peer;  ///< The rank or connection that must answer.
    Duration due;
    Callback done;
    std::uint64_t caller = 0;  ///< For a layer that has several.
  };

  /// Returns the call's id.
  std::uint64_t add(Call call) { return calls_.emplace(next_id_++, std::move(call)).first->first; }

  /// Null if the call has ended, or was made to another peer.
  const Call* find(std::uint64_t id, int peer) const {
    const auto found = calls_.find(id);
    return found != calls_.end() && found->second.peer == peer ? &found->second : nullptr;
  }

  /// Removes a call that is pending.
  Call take(std::uint64_t id) { return std::move(calls_.extract(id).mapped()); }

  /// Removes the chosen calls, oldest first, and passes each to `end`, which may add or end others.
  void end_if(const auto& chosen, const auto& end) {
    std::vector<std::uint64_t> ids;
    for (const auto& [id, call] : calls_) {
      if (chosen(call)) ids.push_back(id);
    }
    for (const std::uint64_t id : ids) {
      if (calls_.contains(id)) end(take(id));
    }
  }

  const std::map<std::uint64_t, Call>& all() const { return calls_; }

 private:
  std::map<std::uint64_t, Call> calls_;
  std::uint64_t next_id_ = 0;
};

}  // namespace thinwire
