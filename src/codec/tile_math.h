#pragma once

// Element-wise passes over a tile that sits in the cache. Each is one IEEE operation per value, so
// the vector width cannot change a result.

#include <cstddef>
#include <span>

namespace thinwire::tile_math {

/// `sum[i] += addend[i]`, for floats of any alignment.
void add(std::span<float> sum, const std::byte* addend);
/// `out[i] = x[i] + y[i] * gain`, rounded twice. `out` may be `x` or `y`.
void add_scaled(std::span<float> out, const float* x, const float* y, float gain);
/// Divides, and replaces every NaN by the library's own.
void finish_sum(std::span<float> sum, int divisor);
bool all_finite(std::span<const float> values);

}  // namespace thinwire::tile_math
