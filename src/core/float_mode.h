#pragma once

// Control of the processor's floating-point mode.

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace thinwire {

/// Puts the thread in the IEEE default mode (round to nearest, subnormals kept) for a scope. A rank
/// that called torch.set_flush_denormal would otherwise compute different bits from its peers.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (was_non_default()) write(saved_ & ~kModeBits);
  }
  ~DefaultFloatMode() {
    if (was_non_default()) write(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kModeBits = 0xe040;  // MXCSR: FTZ, rounding, DAZ
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits = 0x3c00000;  // FPCR: DN, FZ, rounding
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kModeBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
#endif

  bool was_non_default() const { return (saved_ & kModeBits) != 0; }

  std::uint64_t saved_ = read();
};

}  // namespace thinwire
