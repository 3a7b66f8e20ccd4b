#pragma once

// Configures Highway, the SIMD library, and selects between SIMD and scalar kernels. Include this
// file before any Highway header.
//
// A source file of kernels is compiled once per instruction set. Each compilation defines
// `kernels()`, which returns a table of function pointers, or null if that instruction set has no
// kernels. The kernels give the same bytes as the file's scalar reference implementation.

#include <hwy/detect_compiler_arch.h>

// Kernels keep whole blocks in arrays of vectors, so the vector length must be known at compile
// time.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <hwy/cache_control.h>
#include <hwy/targets.h>

#include <cstddef>
#include <cstdint>

namespace thinwire {

/// Prefetches one page ahead by default, because hardware prefetchers stop at each page boundary.
HWY_INLINE void prefetch_ahead(const void* at, std::size_t bytes = 4096) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the array
  hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(at) + bytes));
}

/// False after `set_instruction_set("scalar")`.
bool simd_enabled();

/// Returns the SIMD kernels if they exist and are enabled, and otherwise the scalar reference.
template <class Kernels>
const Kernels& choose(const Kernels* simd, const Kernels& reference) {
  return simd != nullptr && simd_enabled() ? *simd : reference;
}

}  // namespace thinwire
