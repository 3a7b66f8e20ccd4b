// A thread block's threads, as coroutines.

#include "codec/gpu/kernels/threads.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "emulator.h"

namespace thinwire {
namespace {

using gpu::kWarp;

constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackSize = std::size_t{64} << 10;

enum class State : std::uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kEnded };

struct Thread {
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackSize);
  State state = State::kEnded;
  // A lane may be one exchange ahead of its partner.
  std::uint32_t offered[2] = {};
  unsigned exchanges = 0;
};

// One at a time: the device's lock is held.
struct Running {
  std::vector<Thread> threads = std::vector<Thread>(kMaxThreads);
  ucontext_t scheduler{};
  const std::function<void()>* body = nullptr;
  std::uint32_t block = 0;
  int current = 0;
};

Running& running() {
  static auto* const state = new Running;
  return *state;
}

void stop_at(State state) {
  Thread& thread = running().threads[running().current];
  thread.state = state;
  swapcontext(&thread.context, &running().scheduler);
}

[[noreturn]] void fail(const char* why) {
  std::fprintf(stderr, "emulated thread block %u: %s\n", running().block, why);
  std::abort();
}

// Until its threads have all come to a barrier of the thread block, or ended. Returns which.
State run_warp(int first, bool backwards) {
  Running& all = running();
  while (true) {
    for (int step = 0; step < kWarp; ++step) {
      all.current = first + (backwards ? kWarp - 1 - step : step);
      swapcontext(&all.scheduler, &all.threads[all.current].context);
    }
    const State state = all.threads[first].state;
    for (int lane = 1; lane < kWarp; ++lane) {
      if (all.threads[first + lane].state != state) fail("the lanes of a warp have parted ways");
    }
    if (state != State::kAtWarpBarrier) return state;
  }
}

}  // namespace

void emulator::run_block(std::uint32_t block, int threads, const std::function<void()>& body) {
  Running& all = running();
  all.body = &body;
  all.block = block;
  for (int number = 0; number < threads; ++number) {
    Thread& thread = all.threads[number];
    if (thread.context.uc_stack.ss_size == 0) getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackSize};
    thread.exchanges = 0;
    makecontext(
        &thread.context,
        [] {
          (*running().body)();
          stop_at(State::kEnded);
        },
        0);
  }
  static bool backwards = false;
  backwards = !backwards;
  const int warps = threads / kWarp;
  for (int ended = 0; ended < warps;) {
    for (int step = 0; step < warps; ++step) {
      ended += run_warp((backwards ? warps - 1 - step : step) * kWarp, backwards) == State::kEnded;
    }
    if (ended != 0 && ended != warps) fail("some warps wait at a barrier that others never reach");
  }
}

int gpu::thread_index() { return running().current; }
std::uint32_t gpu::block_index() { return running().block; }
void gpu::sync_block() { stop_at(State::kAtBlockBarrier); }
void gpu::sync_warp() { stop_at(State::kAtWarpBarrier); }
void gpu::atomic_add(std::uint64_t* sum, std::uint64_t addend) { *sum += addend; }

std::uint32_t gpu::swap_word(std::uint32_t word, int distance) {
  const int own = running().current;
  const unsigned slot = running().threads[own].exchanges++ % 2;
  running().threads[own].offered[slot] = word;
  sync_warp();
  return running().threads[own ^ distance].offered[slot];
}

}  // namespace thinwire
