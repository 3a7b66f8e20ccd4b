#pragma once

// src/core holds what every other folder builds on, and knows nothing of codecs or networks: tensor
// views, binary serialization, text, errors, futures, event loops, tracing and the thread pool.
//
// Its design serves one rule: a result must not depend on the machine or on timing. Random numbers
// are counter-based (random.h), so any thread can compute any of them. The floating-point mode is
// fixed during arithmetic (float_mode.h). Protocols get time and concurrency only from an
// `EventLoop`, which tests replace by a simulation. Large computations use the thread pool declared
// here: the caller and the pool's workers take task indices from one atomic counter until none is
// left.

#include <cstddef>
#include <functional>

namespace thinwire {

/// Runs `task(0)` to `task(count - 1)` on the calling thread and the thread pool. If a task throws,
/// the remaining tasks are skipped and the exception is rethrown. If the pool is busy with another
/// call, the calling thread runs all tasks itself instead of waiting.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& task);

}  // namespace thinwire
