#pragma once

// An entropy code for a sorted set of positions, whose size depends only on how many there are.
//
// The gaps between the positions are coded with rANS under a geometric distribution. A gap's cost
// is then linear in its length, and the gaps' sum is bounded, so every set fits in the same bytes.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace thinwire::sparse {

/// Codes `kept` distinct positions below `count`.
class PositionCode {
 public:
  /// `kept` must be from 1 to `count`.
  PositionCode(std::size_t count, std::size_t kept);

  /// The bytes that any set takes. It is the same on every processor.
  std::size_t size() const { return size_; }
  /// Fills `out`, which has `size()` bytes. The positions must ascend.
  void encode(std::span<const std::uint64_t> positions, std::span<std::byte> out) const;
  /// Returns ascending positions below `count`. Throws `DecodeError` if the bytes give no such set.
  std::vector<std::uint64_t> decode(std::span<const std::byte> in) const;

 private:
  std::uint32_t frequency(std::size_t symbol) const {
    return starts_[symbol + 1] - starts_[symbol];
  }
  std::size_t most_bytes() const;

  std::size_t count_;
  std::size_t kept_;
  /// A smaller symbol is a gap of that length. This one adds its own value to the gap that follows.
  std::size_t escape_;
  std::vector<std::uint32_t> starts_;  ///< The cumulative frequencies of the symbols.
  std::size_t size_;
};

}  // namespace thinwire::sparse
