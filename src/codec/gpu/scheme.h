#pragma once

#include <cstdint>

namespace thinwire::gpu {

enum class Family : std::uint8_t {
  kFloat32,
  kWords,  ///< 16-bit values that are only moved.
  kHalf,
  kInt,
  kEden,
  kLevel,
  kTopK,
};

/// A format, as plain data for a kernel.
struct Scheme {
  Family family = Family::kFloat32;
  std::uint8_t bits = 0;
  /// A `half::Kind`, a `signs::Scale`, or the flags of an `integer::Scheme` from the lowest bit up.
  std::uint8_t variant = 0;
  std::uint8_t log_block = 0;
  bool seed_in_front = false;  ///< As in `Operand`.
  float threshold = 0;         ///< Or the fraction of "topk".
  float level = 0;
  std::uint32_t tile_bytes = 0;
};

}  // namespace thinwire::gpu
