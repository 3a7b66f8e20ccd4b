#pragma once

#include <algorithm>

#include "codec/low_rank/matrix.h"
#include "codec/low_rank/pass.h"
#include "codec/low_rank/products.h"
#include "core/bytes.h"
#include "thinwire/codec/codec.h"

namespace thinwire::low_rank {

/// The rows of one task.
inline constexpr std::size_t kBand = 16 * kStrip;
/// A band is walked so many columns at a time, for their part of Q to stay in the second cache.
inline constexpr std::size_t kStretch = 2048;
/// From this many values on, a matrix would not stay in a core's cache until it is next read.
inline constexpr std::size_t kWorthStreaming = std::size_t{1} << 20;

struct MatrixShape {
  /// Of `count` values under a "lowrank" whose columns are known.
  static MatrixShape of(const Codec& codec, std::size_t count) {
    return {count / codec.low_rank()->columns, codec.low_rank()->columns};
  }

  std::size_t count() const { return rows * columns; }
  bool operator==(const MatrixShape&) const = default;

  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
};

/// A run of blocks that fits the nearest cache. Those at the matrix's edges may be partly outside.
struct Tile {
  static constexpr std::size_t kColumns = 16 * kWidth;
  static constexpr std::size_t kValues = kStrip * kColumns;

  std::size_t blocks() const { return ceil_div(columns, kWidth); }
  bool whole() const { return rows == kStrip && columns % kWidth == 0; }

  std::size_t top;
  std::size_t left;
  std::size_t rows;
  std::size_t columns;
};

/// Visits the tiles of a band, those of each strip from left to right.
template <class Visit>
void for_each_tile(MatrixShape matrix, std::size_t band, Visit visit) {
  const std::size_t bottom = std::min((band + 1) * kBand, matrix.rows);
  for (std::size_t first = 0; first < matrix.columns; first += kStretch) {
    const std::size_t right = std::min(first + kStretch, matrix.columns);
    for (std::size_t top = band * kBand; top < bottom; top += kStrip) {
      for (std::size_t left = first; left < right; left += Tile::kColumns)
        visit(Tile{top, left, std::min(kStrip, bottom - top),
                   std::min(Tile::kColumns, right - left)});
    }
  }
}

/// What a receiver makes of a product of factors.
struct Rounding {
  /// Feedback can lift a value far above any input. If that overflowed, the call would not count,
  /// and the next would meet the same residual. So a receiver clamps, as the codec "fp16" does.
  static Rounding of_receiver(DType dtype) { return {dtype, true}; }

  bool exact() const { return item_size(dtype) != 2; }
  /// Of up to a tile's values.
  void apply(std::span<float> values) const;

  DType dtype = DType::kFloat32;
  bool clamps = false;
};

/// Where some of a matrix's values go: `count` of them from number `first` on, to `out` from its
/// value number `skip` on.
struct Destination {
  TensorView out;
  Rounding rounding;
  std::size_t first;
  std::size_t count;
  std::size_t skip = 0;
};

/// The matrix P Q^T, laid out for the kernels.
class Factors {
 public:
  Factors(Panels p, Panels q) : p_(std::move(p)), q_(std::move(q)) {}
  Factors(const Matrix& pt, const Matrix& qt) : p_(pt, kStrip), q_(qt, kWidth) {}

  /// The payload of `codec`, which docs/formats.md describes. Any bytes of that size can be read.
  static std::size_t payload_size(const Codec& codec, std::size_t count);
  static Factors read(const Codec& codec, std::size_t count, const std::byte* payload);
  static void write(const Codec& codec, const Matrix& pt, const Matrix& qt, std::byte* payload);

  const Panels& p() const { return p_; }
  const Panels& q() const { return q_; }
  Outer outer(const Tile& tile) const { return {p_.at(tile.top), q_.at(tile.left), p_.rows()}; }
  /// No entry is larger. It is not finite unless both factors are.
  double bound() const;

  /// Writes a band of the matrix, as far as it is wanted.
  void expand(std::size_t band, const Destination& to) const;

 private:
  Panels p_;
  Panels q_;
};

/// Writes the matrix of the factors that will lie at `factors` by the time that it runs.
Pass expansion(const std::shared_ptr<const Factors>* factors, const Codec& codec, Destination to);

}  // namespace thinwire::low_rank
