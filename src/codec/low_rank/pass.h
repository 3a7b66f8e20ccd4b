#pragma once

#include <functional>
#include <memory>

#include "codec/simd.h"
#include "core/float_mode.h"
#include "core/parallel.h"

namespace thinwire::low_rank {

/// A walk over a matrix, as tasks that may run in any order and on any threads.
struct Pass {
  static Pass single(std::function<void()> work) {
    return {1, 0, [work = std::move(work)](std::size_t /*task*/) { work(); }};
  }

  void run(std::size_t first, std::size_t end) const {
    parallel_for(end - first, [&](std::size_t number) {
      const DefaultFloatMode float_mode;
      task(first + number);
      hwy::FlushStream();
    });
  }
  void run() const { run(0, tasks); }

  std::size_t tasks = 0;
  std::size_t cost = 0;  ///< Of one task, in multiply-adds.
  std::function<void(std::size_t)> task;
  std::shared_ptr<const void> owner;  ///< Of what the tasks refer to, if nothing else keeps it.
};

}  // namespace thinwire::low_rank
