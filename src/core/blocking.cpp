#include "core/blocking.h"

#include <atomic>

namespace thinwire {
namespace {

std::atomic<BlockingHook> blocking_hook = nullptr;

}  // namespace

void set_blocking_hook(BlockingHook hook) { blocking_hook = hook; }

void run_blocking(const std::function<void()>& wait) {
  const BlockingHook hook = blocking_hook;
  hook != nullptr ? hook(wait) : wait();
}

}  // namespace thinwire
