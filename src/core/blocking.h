#pragma once

// Waits for another thread of the library. A custom codec that is written in Python needs the GIL
// on that other thread, so the waiting thread must not hold the GIL. The bindings install a hook
// that releases it. Without a hook, these are plain waits.

#include <functional>
#include <mutex>

namespace thinwire {

/// Must call `wait` once, on the calling thread.
using BlockingHook = void (*)(const std::function<void()>& wait);

void set_blocking_hook(BlockingHook hook);

/// Calls `wait` through the hook.
void run_blocking(const std::function<void()>& wait);

/// A mutex whose holder may run a codec, or wait for a thread that does.
class BlockingMutex {
 public:
  void lock() {
    if (!mutex_.try_lock()) run_blocking([this] { mutex_.lock(); });
  }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace thinwire
