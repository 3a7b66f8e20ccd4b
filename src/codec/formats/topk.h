#pragma once

// topk: the scalar reference for selecting a block's k largest magnitudes. Among equal magnitudes,
// the earlier ones are selected. topk_layout.h says how a block is stored.

#include <algorithm>
#include <array>
#include <functional>

#include "codec/scalar.h"

namespace thinwire::topk {

inline constexpr std::size_t kMaxBlockLength = 4096;

/// Writes the k selected positions to `indices`, in ascending order. `indices` must have room for
/// as many positions as there are values.
inline void select(std::span<const float> values, std::size_t k, std::uint16_t* indices) {
  std::array<std::uint32_t, kMaxBlockLength> magnitudes;  // NOLINT(*-member-init): filled next
  const auto end = std::transform(values.begin(), values.end(), magnitudes.begin(), magnitude_bits);
  const auto kth = magnitudes.begin() + k - 1;
  std::nth_element(magnitudes.begin(), kth, end, std::greater());
  auto ties = std::count(magnitudes.begin(), kth + 1, *kth);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t magnitude = magnitude_bits(values[i]);
    if (magnitude > *kth || (magnitude == *kth && ties-- > 0)) *indices++ = i;
  }
}

struct Kernels {
  decltype(&topk::select) select;
};
/// The kernels for the instruction set in use.
const Kernels& best();

}  // namespace thinwire::topk
