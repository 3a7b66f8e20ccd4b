#pragma once

#include <cstddef>
#include <functional>

namespace thinwire {

/// Runs `task(0)` to `task(count - 1)` on the caller and the thread pool, or until one throws.
/// While the pool serves another caller, this one works alone rather than wait.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& task);

}  // namespace thinwire
