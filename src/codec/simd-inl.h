// What the kernels share. Highway includes this once per instruction set, hence the toggling guard.
#if defined(THINWIRE_CODEC_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef THINWIRE_CODEC_SIMD_INL_H
#undef THINWIRE_CODEC_SIMD_INL_H
#else
#define THINWIRE_CODEC_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include "codec/scalar.h"
#include "thinwire/codec/format.h"

#undef THINWIRE_HAS_VECTORS
#define THINWIRE_HAS_VECTORS (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

#if THINWIRE_HAS_VECTORS
HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// At most 256 bits: that already saturates memory, and leaves two widths to get right.
inline constexpr hn::CappedTag<float, 8> kF32;
inline constexpr hn::CappedTag<std::int32_t, 8> kI32;
inline constexpr hn::CappedTag<std::int16_t, 16> kI16;
inline constexpr hn::CappedTag<std::uint8_t, 32> kU8;
using F32 = hn::Vec<decltype(kF32)>;
using I32 = hn::Vec<decltype(kI32)>;
using I16 = hn::Vec<decltype(kI16)>;

/// Floats in a vector. An `I16` has twice as many lanes.
inline constexpr std::size_t kLanes = hn::MaxLanes(kF32);

template <class T>
HWY_INLINE const T* as(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}
template <class T>
HWY_INLINE T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

/// Hardware prefetchers stop at each page boundary; this runs a page ahead of them.
HWY_INLINE void prefetch_ahead(const void* at) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the array
  hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(at) + 4096));
}

/// The lanes of `low`, then those of `high`, saturated to 16 bits.
HWY_INLINE I16 narrow(I32 low, I32 high) {
#if HWY_MAX_BYTES > 16
  // x86 packs each 128-bit half on its own.
  return hn::ReorderDemote2To(kI16, hn::ConcatLowerLower(kI32, high, low),
                              hn::ConcatUpperUpper(kI32, high, low));
#else
  return hn::ReorderDemote2To(kI16, low, high);
#endif
}

/// `round_to_int(x[i] * gain)` for the next 2 * kLanes values.
HWY_INLINE I16 load_rounded(const float* x, F32 gain) {
  const F32 bias = hn::Set(kF32, kRoundingBias);
  const I32 low = hn::BitCast(kI32, hn::LoadU(kF32, x) * gain + bias);
  const I32 high = hn::BitCast(kI32, hn::LoadU(kF32, x + kLanes) * gain + bias);
  return narrow(low - hn::BitCast(kI32, bias), high - hn::BitCast(kI32, bias));
}

template <Write kWrite>
HWY_INLINE void put(F32 values, float* out) {
  if constexpr (kWrite == Write::kAdd) {
    hn::StoreU(hn::LoadU(kF32, out) + values, kF32, out);
  } else if constexpr (kWrite == Write::kSet) {
    hn::StoreU(values, kF32, out);
  } else {
    // 16 bytes at a time, as that is all the alignment that malloc and NumPy give.
    constexpr hn::Full128<float> kQuad;
#if HWY_MAX_BYTES > 16
    hn::Stream(hn::LowerHalf(kQuad, values), kQuad, out);
    hn::Stream(hn::UpperHalf(kQuad, values), kQuad, out + 4);
#else
    hn::Stream(values, kQuad, out);
#endif
  }
}

/// Calls `Decoder::run<write>(out, args...)`, so that the choice is made outside the loop.
template <class Decoder, class... Args>
HWY_INLINE void decode_with(Write write, std::span<float> out, Args... args) {
  if (write == Write::kAdd) return Decoder::template run<Write::kAdd>(out, args...);
  if (write == Write::kSet || reinterpret_cast<std::uintptr_t>(out.data()) % 16 != 0) {
    return Decoder::template run<Write::kSet>(out, args...);
  }
  Decoder::template run<Write::kStream>(out, args...);
}

}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif  // THINWIRE_HAS_VECTORS

#endif  // toggling guard
