#pragma once

// The state behind a `Group`, which gossip, windows and stores share.

#include <sys/types.h>

#include <mutex>

#include "collective/plans.h"
#include "collective/scheduler.h"
#include "core/blocking.h"
#include "transport/multiplexer.h"

namespace thinwire {

/// The state through which callers' threads submit work to a group. Only tasks on the event loop
/// touch the scheduler.
struct Group::State {
  /// How a group maps onto the engine that it shares with its parent and its subgroups.
  struct EngineMapping {
    std::shared_ptr<Multiplexer> multiplexer;
    std::uint32_t group_id = 0;     ///< The group's id in the multiplexer.
    std::vector<int> engine_ranks;  ///< The group's ranks, as the engine numbers them.
    std::string settings;           ///< As in `PlanContext`.
  };

  State(Endpoint new_endpoint, const GroupOptions& options, EngineMapping new_mapping);

  /// Creates the subgroup of `ranks`, under `group_id` in the multiplexer.
  std::shared_ptr<State> make_subgroup(const std::vector<int>& ranks, std::uint32_t group_id);
  /// The group id after the last one that this rank has opened.
  std::uint32_t first_unused();
  /// The context, with `streams` in place of the group's own codec state if they are given.
  PlanContext context_with(const std::optional<Streams>& streams) const;

  /// Throws in a forked child, which has the group's memory but not its thread.
  void check_process() const;
  std::unique_lock<BlockingMutex> lock();
  /// Like `lock`, but throws if the group is closed.
  std::unique_lock<BlockingMutex> lock_open();

  /// Hands a plan to the scheduler. Hold the lock from `lock_open` for this call and for the
  /// planning, so that operations use codec state in the order of their submission.
  Future start(Plan plan);
  /// Takes the lock, calls `make_plan`, and starts the result.
  template <class MakePlan>
  Future submit(MakePlan make_plan) {
    const auto guard = lock_open();
    return start(make_plan());
  }
  /// Runs a task on the event loop and waits for it. The lock must be held. Once the group has been
  /// released, the task runs on the calling thread.
  void run_on_loop(const std::function<void()>& task);

  /// Lets the event loop, if the group still has one, wait for `future`. This drives a simulated
  /// loop.
  void await(const Future& future);
  /// Waits until all connections have closed, then frees the scheduler and the event loop.
  void release();

  Endpoint endpoint;  ///< Without its event loop and its transport.
  const GroupOptions options;
  EngineMapping mapping;
  PlanContext context;
  const pid_t process;  ///< The process that created the group.
  BlockingMutex mutex;
  std::shared_ptr<EventLoop> loop;  ///< Null once released.
  std::shared_ptr<Scheduler> scheduler;
  const Future disconnected;  ///< Completes once every connection has closed.
  bool closed = false;
  /// The next free RPC address. All ranks allocate addresses in the same order.
  std::uint64_t next_address = 0;
  GroupStats last_stats;  ///< Kept for calls of `stats` after the group has closed.

 private:
  std::shared_ptr<Scheduler> make_scheduler();
};

}  // namespace thinwire
