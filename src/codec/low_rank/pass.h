#pragma once

// The unit in which low-rank work is handed to the thread pool.

#include <functional>
#include <memory>

#include "codec/simd.h"
#include "core/float_mode.h"
#include "core/parallel.h"

namespace thinwire::low_rank {

/// One pass over a matrix, split into tasks that may run in any order and on any threads.
struct Pass {
  /// A pass with only one task.
  static Pass single(std::function<void()> work) {
    return {1, 0, [work = std::move(work)](std::size_t /*task*/) { work(); }};
  }

  /// Runs the tasks from `first` to `end` in parallel, and waits for them.
  void run(std::size_t first, std::size_t end) const {
    parallel_for(end - first, [&](std::size_t index) {
      const DefaultFloatMode float_mode;
      task(first + index);
      hwy::FlushStream();
    });
  }
  void run() const { run(0, tasks); }

  std::size_t tasks = 0;
  std::size_t cost = 0;  ///< The cost of one task, in multiply-adds.
  std::function<void(std::size_t)> task;
  /// Keeps the tasks' data alive, if nothing else does.
  std::shared_ptr<const void> owner;
};

}  // namespace thinwire::low_rank
