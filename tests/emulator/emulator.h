#pragma once

// A GPU made of the CPU. It runs the kernels' own code, with a coroutine for each thread, and is
// as unforgiving as it can be:
//
//   - The host faults if it touches device memory, which starts as junk and is never used twice.
//   - A stream does nothing until somebody waits for it, or has asked about it several times.
//   - Threads run one after another between barriers, forwards in one thread block and backwards in
//     the next. A barrier that not all reach ends the process, and so does a write past an array.
//
// It knows nothing of speed, nor of the compiler that a real one needs.

#include <cstdint>
#include <functional>

#include "codec/gpu/runtime.h"

namespace thinwire::emulator {

/// Makes it the library's runtime, for the rest of the process.
void install();

struct Counters {
  std::uint64_t launches = 0;
  std::uint64_t bytes_to_host = 0;
};
Counters counters();

/// Runs `body` as each thread of one thread block.
void run_block(std::uint32_t block, int threads, const std::function<void()>& body);

}  // namespace thinwire::emulator
