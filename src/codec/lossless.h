#pragma once

// The codec "lossless". A few exponents account for nearly all values of a real tensor, so each
// block gives its commonest ones short codes, and keeps signs and mantissas as they are.
//
// It is no `Format`: it works on a tensor's own bytes, and its size depends on them.

#include <cstddef>
#include <optional>
#include <span>

#include "thinwire/core/dtype.h"

namespace thinwire::lossless {

inline constexpr std::size_t kBlock = 4096;

constexpr bool applies_to(DType dtype) { return dtype < DType::kFloat64; }
/// On normally distributed values.
double typical_ratio(DType dtype);

/// A table of where each block ends, then the blocks.
class Payload {
 public:
  static std::size_t size_bound(DType dtype, std::size_t count);
  /// The size of the payload with which `bytes` begin, if there is one that is safe to read.
  static std::optional<std::size_t> measure(DType dtype, std::size_t count,
                                            std::span<const std::byte> bytes);

  Payload(DType dtype, std::size_t count, std::byte* bytes)
      : dtype_(dtype), count_(count), bytes_(bytes) {}

  /// As `TensorView`'s, for whole blocks. They must be written in order.
  void read(std::size_t first, std::size_t count, std::byte* values) const;
  void write(std::size_t first, std::size_t count, const std::byte* values) const;
  /// Once all blocks are written.
  std::span<const std::byte> bytes() const;

 private:
  DType dtype_;
  std::size_t count_;
  std::byte* bytes_;
};

}  // namespace thinwire::lossless
