// Implements `SimulatedLoop`, the event loop with a simulated clock.

#include "thinwire/core/event_loop.h"

namespace thinwire {

void SimulatedLoop::post_after(Duration delay, Task task) {
  // Tasks that are due at the same time run in the order in which they were posted.
  tasks_.emplace(now_ + delay, std::move(task));
}

void SimulatedLoop::await(const Future& future) {
  while (!future.done() && !tasks_.empty()) run_next();
}

void SimulatedLoop::run_for(Duration span) {
  const Duration end = now_ + span;
  while (!tasks_.empty() && tasks_.begin()->first <= end) run_next();
  now_ = end;
}

void SimulatedLoop::run_next() {
  const auto next = tasks_.extract(tasks_.begin());
  now_ = next.key();
  next.mapped()();
}

}  // namespace thinwire
