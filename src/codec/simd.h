#pragma once

// Include this before any Highway header.
//
// A file of kernels is compiled once per instruction set. Each pass defines `kernels()`, a table of
// function pointers that give the same bytes as the file's scalar reference, or null where the
// instruction set has nothing to offer.

#include <hwy/detect_compiler_arch.h>

// Kernels keep whole blocks in arrays of vectors, so the vector length must be known when
// compiling.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <hwy/cache_control.h>
#include <hwy/targets.h>

#include <cstddef>
#include <cstdint>

namespace thinwire {

/// Hardware prefetchers stop at each page boundary; this runs a page ahead of them.
HWY_INLINE void prefetch_ahead(const void* at, std::size_t bytes = 4096) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the array
  hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(at) + bytes));
}

bool simd_enabled();

template <class Kernels>
const Kernels& choose(const Kernels* simd, const Kernels& reference) {
  return simd != nullptr && simd_enabled() ? *simd : reference;
}

}  // namespace thinwire
