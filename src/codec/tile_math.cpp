#include "codec/tile_math.h"

#include <algorithm>

#include "codec/scalar.h"
#include "codec/simd.h"
#include "core/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/tile_math.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Plain loops, which the compiler vectorises once for each instruction set.
HWY_BEFORE_NAMESPACE();
namespace thinwire::tile_math::HWY_NAMESPACE {
namespace {

void add(std::span<float> sum, const std::byte* addend) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += load<float>(addend + i * sizeof(float));
}

void add_scaled(std::span<float> out, const float* x, const float* y, float gain) {
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = x[i] + y[i] * gain;
}

HWY_INLINE float with_own_nan(float x) { return magnitude_bits(x) > kInfinityBits ? kNaN : x; }

void finish_sum(std::span<float> sum, int divisor) {
  const auto by = static_cast<float>(divisor);
  if (std::has_single_bit(static_cast<unsigned>(divisor))) {
    for (float& x : sum) x = with_own_nan(x * (1 / by));  // The same bits as dividing, sooner.
  } else {
    for (float& x : sum) x = with_own_nan(x / by);
  }
}

bool all_finite(std::span<const float> values) {
  std::uint32_t peak = 0;
  for (const float x : values) peak = std::max(peak, magnitude_bits(x));
  return peak < kInfinityBits;
}

}  // namespace
}  // namespace thinwire::tile_math::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire::tile_math {

HWY_EXPORT(add);
HWY_EXPORT(add_scaled);
HWY_EXPORT(finish_sum);
HWY_EXPORT(all_finite);

void add(std::span<float> sum, const std::byte* addend) { HWY_DYNAMIC_DISPATCH(add)(sum, addend); }

void add_scaled(std::span<float> out, const float* x, const float* y, float gain) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(out, x, y, gain);
}

void finish_sum(std::span<float> sum, int divisor) {
  HWY_DYNAMIC_DISPATCH(finish_sum)(sum, divisor);
}

bool all_finite(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(all_finite)(values); }

}  // namespace thinwire::tile_math
#endif  // HWY_ONCE
