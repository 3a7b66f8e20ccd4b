#pragma once

// topk: choosing a block's k largest magnitudes, and its scalar reference. Of equal ones, the
// earlier win.

#include <algorithm>
#include <array>
#include <functional>

#include "codec/scalar.h"

namespace thinwire::topk {

inline constexpr std::size_t kLongestBlock = 4096;

/// Writes the k chosen positions to `chosen`, ascending. It has room for one per value.
inline void select(std::span<const float> values, std::size_t k, std::uint16_t* chosen) {
  std::array<std::uint32_t, kLongestBlock> sizes;  // NOLINT(*-member-init): filled next
  const auto end = std::transform(values.begin(), values.end(), sizes.begin(), magnitude_bits);
  const auto last = sizes.begin() + k - 1;
  std::nth_element(sizes.begin(), last, end, std::greater());
  auto ties = std::count(sizes.begin(), last + 1, *last);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t size = magnitude_bits(values[i]);
    if (size > *last || (size == *last && ties-- > 0)) *chosen++ = i;
  }
}

struct Kernels {
  decltype(&topk::select) select;
};
const Kernels& best();

}  // namespace thinwire::topk
