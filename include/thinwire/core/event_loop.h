#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "thinwire/core/future.h"

namespace thinwire {

/// A clock and a queue of tasks that run one at a time. Protocols know no other source of time or
/// concurrency, so the same code runs on a real thread and in a simulation.
class EventLoop {
 public:
  using Task = std::function<void()>;

  virtual ~EventLoop() = default;

  /// Time since some fixed moment.
  virtual Duration now() const = 0;
  /// Runs `task` after those posted before it. The one call that any thread may make.
  virtual void post(Task task) = 0;
  virtual void post_after(Duration delay, Task task) = 0;
  /// From outside the loop: lets it run until `future` is done, without throwing its error.
  virtual void await(const Future& future) = 0;
};

/// A loop with a thread of its own and the steady clock.
std::shared_ptr<EventLoop> make_thread_loop();

/// A loop with no thread and a clock that jumps from task to task, so that a run repeats exactly.
class SimulatedLoop final : public EventLoop {
 public:
  Duration now() const override { return now_; }
  void post(Task task) override { post_after({}, std::move(task)); }
  void post_after(Duration delay, Task task) override;
  /// Also returns if no task is left.
  void await(const Future& future) override;
  void run_for(Duration span);

 private:
  void run_next();

  Duration now_{};
  std::multimap<Duration, Task> tasks_;
};

}  // namespace thinwire
