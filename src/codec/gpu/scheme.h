#pragma once

// Describes a format to the CUDA kernels, which cannot call a `Format`.

#include <cstdint>

namespace thinwire::gpu {

/// The kind of format. The order matters: see `StepKernel`.
enum class Family : std::uint8_t {
  kFloat32,
  kRaw16,  ///< 16-bit values that are copied bit for bit.
  kHalf,
  kInt,
  kEden,
  kLevel,  ///< "sign", "threshold1" and "threshold2".
  kTopK,
};

/// A format, as plain data for a kernel.
struct Scheme {
  Family family = Family::kFloat32;
  std::uint8_t bits = 0;  ///< The width of one value's code.
  /// A `half::Kind`, a `signs::LevelSource`, or the flags of an `integer::Scheme` from the lowest
  /// bit up.
  std::uint8_t variant = 0;
  std::uint8_t log_block = 0;    ///< log2 of the block length.
  bool seed_prefixed = false;    ///< See `Operand::seed_prefixed`.
  float threshold = 0;           ///< The threshold of `kLevel`, or the fraction that "topk" keeps.
  float level = 0;               ///< The fixed level of "threshold1" and "threshold2".
  std::uint32_t tile_bytes = 0;  ///< The encoded size of `kTileSize` values.
};

}  // namespace thinwire::gpu
