// Runs a thread block's threads as coroutines, and implements codec/gpu/kernels/threads.h for them.

#include "codec/gpu/kernels/threads.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "emulator.h"

namespace thinwire {
namespace {

using gpu::kWarpSize;

constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackSize = std::size_t{64} << 10;

enum class State : std::uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kEnded };

struct Thread {
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackSize);
  State state = State::kEnded;
  // The words that this lane passed to its last two shuffles. A lane may be one shuffle ahead of
  // the lane that reads its word.
  std::uint32_t shuffled[2] = {};
  unsigned shuffles = 0;
};

// The thread block that is running. Only one runs at a time, because the device's mutex is held.
struct BlockState {
  std::vector<Thread> threads = std::vector<Thread>(kMaxThreads);
  ucontext_t scheduler{};
  const std::function<void()>* body = nullptr;
  std::uint32_t block = 0;
  int current = 0;
};

BlockState& block_state() {
  static auto* const state = new BlockState;
  return *state;
}

void yield_at(State state) {
  Thread& thread = block_state().threads[block_state().current];
  thread.state = state;
  swapcontext(&thread.context, &block_state().scheduler);
}

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "emulated thread block %u: %s\n", block_state().block, reason);
  std::abort();
}

// Runs a warp until all its threads have reached a thread block barrier, or all have ended. Returns
// which of the two happened.
State run_warp(int first, bool backwards) {
  BlockState& shared = block_state();
  while (true) {
    for (int step = 0; step < kWarpSize; ++step) {
      shared.current = first + (backwards ? kWarpSize - 1 - step : step);
      swapcontext(&shared.scheduler, &shared.threads[shared.current].context);
    }
    const State state = shared.threads[first].state;
    for (int lane = 1; lane < kWarpSize; ++lane) {
      if (shared.threads[first + lane].state != state) fail("the lanes of a warp have parted ways");
    }
    if (state != State::kAtWarpBarrier) return state;
  }
}

}  // namespace

void emulator::run_block(std::uint32_t block, int threads, const std::function<void()>& body) {
  BlockState& shared = block_state();
  shared.body = &body;
  shared.block = block;
  for (int number = 0; number < threads; ++number) {
    Thread& thread = shared.threads[number];
    if (thread.context.uc_stack.ss_size == 0) getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackSize};
    thread.shuffles = 0;
    makecontext(
        &thread.context,
        [] {
          (*block_state().body)();
          yield_at(State::kEnded);
        },
        0);
  }
  static bool backwards = false;
  backwards = !backwards;
  const int warps = threads / kWarpSize;
  for (int ended = 0; ended < warps;) {
    for (int step = 0; step < warps; ++step) {
      ended +=
          run_warp((backwards ? warps - 1 - step : step) * kWarpSize, backwards) == State::kEnded;
    }
    if (ended != 0 && ended != warps) fail("some warps wait at a barrier that others never reach");
  }
}

int gpu::thread_index() { return block_state().current; }
std::uint32_t gpu::block_index() { return block_state().block; }
void gpu::sync_block() { yield_at(State::kAtBlockBarrier); }
void gpu::sync_warp() { yield_at(State::kAtWarpBarrier); }
void gpu::atomic_add(std::uint64_t* sum, std::uint64_t addend) { *sum += addend; }

std::uint32_t gpu::shuffle_xor_word(std::uint32_t word, int lane_mask) {
  const int thread = block_state().current;
  const unsigned slot = block_state().threads[thread].shuffles++ % 2;
  block_state().threads[thread].shuffled[slot] = word;
  sync_warp();
  return block_state().threads[thread ^ lane_mask].shuffled[slot];
}

}  // namespace thinwire
