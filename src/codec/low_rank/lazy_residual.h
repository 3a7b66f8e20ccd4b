#pragma once

// PowerSGD's error feedback residual on the host, stored so that its subtraction can be deferred.
// power_step.h defines the matrix A, and its blocks, strips and tiles.

#include <memory>

#include "codec/low_rank/factors.h"
#include "codec/residual.h"

namespace thinwire::low_rank {

/// The factors that a call sent, and how a receiver rounds their product.
struct SentFactors {
  std::shared_ptr<const Factors> factors;
  Rounding rounding;
};

/// The residual of "lowrank" between calls, kept as the last call's matrix A and the factors that
/// were sent. The next call subtracts their product from A as it reads A, which saves a pass.
///
/// A is stored block after block, padded with zeros, so that both passes read it sequentially.
class LazyResidual {
 public:
  explicit LazyResidual(MatrixShape matrix)
      : matrix_(matrix),
        per_strip_(ceil_div(matrix.columns, kBlockColumns) * kBlockValues),
        values_(ceil_div(matrix.rows, kBlockRows) * per_strip_) {}

  MatrixShape matrix() const { return matrix_; }
  /// The packed blocks of A from this tile on.
  const float* at(const Tile& tile) const { return values_.data() + offset(tile); }
  float* at(const Tile& tile) { return values_.data() + offset(tile); }

  /// Computes one tile of the residual into `out`, as packed blocks.
  void materialize_tile(const Tile& tile, float* out) const;
  /// Computes the whole residual, in row-major order.
  std::shared_ptr<Residual> materialize() const;

  SentFactors sent;

 private:
  std::size_t offset(const Tile& tile) const {
    return tile.top / kBlockRows * per_strip_ + tile.left * kBlockRows;
  }

  MatrixShape matrix_;
  std::size_t per_strip_;  ///< The number of values in a strip, with padding.
  AlignedVector<float> values_;
};

/// Copies one tile of a row-major matrix to `out`, as packed blocks padded with zeros.
void pack(const Tile& tile, MatrixView<const float> matrix, float* out);

}  // namespace thinwire::low_rank
