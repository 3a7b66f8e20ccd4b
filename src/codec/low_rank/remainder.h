#pragma once

#include <memory>

#include "codec/low_rank/factors.h"
#include "codec/residual.h"

namespace thinwire::low_rank {

/// What a call has sent.
struct Sent {
  std::shared_ptr<const Factors> factors;
  Rounding rounding;
};

/// The residual of "lowrank" as it is kept between calls: the last call's matrix, and what was sent
/// of it. The next call subtracts one from the other as it reads them, which saves a pass.
///
/// The values lie block after block, padded with zeros, so that both passes read them in order.
class Remainder {
 public:
  explicit Remainder(MatrixShape matrix)
      : matrix_(matrix),
        per_strip_(ceil_div(matrix.columns, kWidth) * kBlock),
        values_(ceil_div(matrix.rows, kStrip) * per_strip_) {}

  MatrixShape matrix() const { return matrix_; }
  const float* at(const Tile& tile) const { return values_.data() + offset(tile); }
  float* at(const Tile& tile) { return values_.data() + offset(tile); }

  /// Fills `out` with a tile of the residual, packed.
  void settle(const Tile& tile, float* out) const;
  std::shared_ptr<Residual> settled() const;

  Sent sent;

 private:
  std::size_t offset(const Tile& tile) const {
    return tile.top / kStrip * per_strip_ + tile.left * kStrip;
  }

  MatrixShape matrix_;
  std::size_t per_strip_;
  AlignedVector<float> values_;
};

/// Fills `out` with a tile of a matrix in row-major order, packed and padded with zeros.
void pack(const Tile& tile, Rows<const float> matrix, float* out);

}  // namespace thinwire::low_rank
