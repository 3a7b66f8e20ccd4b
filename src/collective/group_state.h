#pragma once

#include <sys/types.h>

#include <mutex>

#include "collective/plans.h"
#include "collective/scheduler.h"
#include "transport/multiplexer.h"

namespace thinwire {

/// The callers' side of a group, and of what is built on one. Only tasks on the loop touch the
/// scheduler.
struct Group::State {
  /// A group's place among all that share an engine.
  struct Family {
    std::shared_ptr<Multiplexer> multiplexer;
    std::uint32_t number = 0;
    std::vector<int> members;  ///< Its ranks, as the engine numbers them.
    std::string settings;
  };

  State(Endpoint given, const GroupOptions& options, Family place);

  /// The group of these ranks of this one.
  std::shared_ptr<State> branch(const std::vector<int>& ranks, std::uint32_t number);
  std::uint32_t first_unused();
  PlanContext context_with(const std::optional<Streams>& streams) const;

  /// A forked child has the group's memory but not its thread.
  void check_process() const;
  std::unique_lock<std::mutex> lock();
  /// The same, but throws if the group is closed.
  std::unique_lock<std::mutex> lock_open();

  /// With the lock from `lock_open`. So that streams take their turns in the order of submission,
  /// planning must be under it too.
  Future start(Plan plan);
  template <class MakePlan>
  Future submit(MakePlan plan) {
    const auto held = lock_open();
    return start(plan());
  }
  /// With the lock held. Once the group has been released, the task runs right here.
  void run_on_loop(const std::function<void()>& task);

  void await(const Future& future);
  void release();

  Endpoint endpoint;  ///< Without its loop and its transport.
  const GroupOptions options;
  Family family;
  PlanContext context;
  const pid_t process;
  std::mutex mutex;
  std::shared_ptr<EventLoop> loop;
  std::shared_ptr<Scheduler> scheduler;
  const Future gone;
  bool closed = false;
  std::uint64_t next_address = 0;  ///< For the service. All ranks take them in the same order.
  GroupStats last_stats;

 private:
  std::shared_ptr<Scheduler> make_scheduler();
};

}  // namespace thinwire
