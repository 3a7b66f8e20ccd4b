#pragma once

// PowerSGD's factors: their payload, and the reconstruction of the matrix P Q^T tile by tile.
// power_step.h defines blocks, strips, tiles and bands, and matrix.h defines panels.

#include <algorithm>

#include "codec/low_rank/matrix.h"
#include "codec/low_rank/pass.h"
#include "codec/low_rank/products.h"
#include "core/bytes.h"
#include "thinwire/codec/codec.h"

namespace thinwire::low_rank {

/// The number of rows in a band, which one task processes.
inline constexpr std::size_t kBandRows = 16 * kBlockRows;
/// A band is processed this many columns at a time, so that their part of Q stays in the L2 cache.
inline constexpr std::size_t kSweepColumns = 2048;
/// A matrix of at least this many values would not stay in a core's cache until it is next read, so
/// it is written with non-temporal stores.
inline constexpr std::size_t kStreamingThreshold = std::size_t{1} << 20;

/// The shape of the matrix that a tensor is viewed as.
struct MatrixShape {
  /// The shape of `count` values under a "lowrank" codec whose number of columns is known.
  static MatrixShape of(const Codec& codec, std::size_t count) {
    return {count / codec.low_rank()->columns, codec.low_rank()->columns};
  }

  std::size_t count() const { return rows * columns; }
  bool operator==(const MatrixShape&) const = default;

  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
};

/// Consecutive blocks of one strip that fit the L1 cache. At the matrix's edges, a block may lie
/// partly outside the matrix.
struct Tile {
  static constexpr std::size_t kColumns = 16 * kBlockColumns;
  static constexpr std::size_t kValues = kBlockRows * kColumns;

  std::size_t blocks() const { return ceil_div(columns, kBlockColumns); }
  bool has_full_blocks() const { return rows == kBlockRows && columns % kBlockColumns == 0; }

  std::size_t top;
  std::size_t left;
  std::size_t rows;
  std::size_t columns;
};

/// Calls `visit(tile)` for each tile of a band. The tiles of each strip come from left to right.
template <class Visit>
void for_each_tile(MatrixShape matrix, std::size_t band, Visit visit) {
  const std::size_t bottom = std::min((band + 1) * kBandRows, matrix.rows);
  for (std::size_t first = 0; first < matrix.columns; first += kSweepColumns) {
    const std::size_t right = std::min(first + kSweepColumns, matrix.columns);
    for (std::size_t top = band * kBandRows; top < bottom; top += kBlockRows) {
      for (std::size_t left = first; left < right; left += Tile::kColumns)
        visit(Tile{top, left, std::min(kBlockRows, bottom - top),
                   std::min(Tile::kColumns, right - left)});
    }
  }
}

/// How a receiver rounds the product of the factors to its dtype.
struct Rounding {
  /// A receiver clamps, as the codec "fp16" does, because error feedback can lift a value far above
  /// any input. If that value overflowed, the call would be discarded, and the next call would
  /// overflow on the same residual.
  static Rounding of_receiver(DType dtype) { return {dtype, true}; }

  bool exact() const { return item_size(dtype) != 2; }
  /// Rounds at most `Tile::kValues` values in place.
  void apply(std::span<float> values) const;

  DType dtype = DType::kFloat32;
  bool clamps = false;
};

/// Where to write part of a reconstructed matrix: `count` values from index `first` on go to `out`,
/// starting at its index `skip`.
struct Destination {
  TensorView out;
  Rounding rounding;
  std::size_t first;
  std::size_t count;
  std::size_t skip = 0;
};

/// The factors of a matrix P Q^T, laid out as panels for the kernels.
class Factors {
 public:
  Factors(Panels p, Panels q) : p_(std::move(p)), q_(std::move(q)) {}
  Factors(const Matrix& pt, const Matrix& qt) : p_(pt, kBlockRows), q_(qt, kBlockColumns) {}

  /// Measure, read and write the payload of `codec` for `count` values, which docs/formats.md
  /// describes. Any bytes of that size are safe to read.
  static std::size_t payload_size(const Codec& codec, std::size_t count);
  static Factors read(const Codec& codec, std::size_t count, const std::byte* payload);
  static void write(const Codec& codec, const Matrix& pt, const Matrix& qt, std::byte* payload);

  const Panels& p() const { return p_; }
  const Panels& q() const { return q_; }
  FactorPanels panels(const Tile& tile) const {
    return {p_.at(tile.top), q_.at(tile.left), p_.rows()};
  }
  /// An upper bound on the magnitude of every entry. It is non-finite if either factor is.
  double magnitude_bound() const;

  /// Computes one band of the matrix, and writes the values that `to` asks for.
  void reconstruct(std::size_t band, const Destination& to) const;

 private:
  Panels p_;
  Panels q_;
};

/// Returns a pass that writes P Q^T to `to`. `*factors` need not be set until the pass runs.
Pass reconstruction_pass(const std::shared_ptr<const Factors>* factors, const Codec& codec,
                         Destination to);

}  // namespace thinwire::low_rank
