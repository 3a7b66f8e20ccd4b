#include "codec/low_rank/lazy_residual.h"

#include "codec/tile_math.h"

namespace thinwire::low_rank {
namespace {

// Calls `visit(row, column, packed offset, length)` for each row of each block of the tile, leaving
// out what lies outside the matrix.
template <class Visit>
void for_each_run(const Tile& tile, Visit visit) {
  for (std::size_t i = 0; i < tile.rows; ++i) {
    for (std::size_t j = 0; j < tile.columns; j += kBlockColumns) {
      visit(tile.top + i, tile.left + j, j * kBlockRows + i * kBlockColumns,
            std::min(kBlockColumns, tile.columns - j));
    }
  }
}

}  // namespace

void LazyResidual::materialize_tile(const Tile& tile, float* out) const {
  const std::span values(out, tile.blocks() * kBlockValues);
  run(Reconstruct{tile.blocks(), sent.factors->panels(tile), BlockView<float>::packed(out),
                  Write::kSet});
  sent.rounding.apply(values);
  tile_math::add_scaled(values, at(tile), out, -1);
}

std::shared_ptr<Residual> LazyResidual::materialize() const {
  auto residual = std::make_shared<Residual>(matrix_.count(), 32);
  const MatrixView<float> rows{residual->floats(), matrix_.columns};
  const auto materialize_band = [&](std::size_t band) {
    alignas(64) float packed[Tile::kValues];
    for_each_tile(matrix_, band, [&](const Tile& tile) {
      materialize_tile(tile, packed);
      for_each_run(tile, [&](auto i, auto j, auto at, auto length) {
        std::copy_n(packed + at, length, rows[i] + j);
      });
    });
  };
  Pass{.tasks = ceil_div(matrix_.rows, kBandRows), .task = materialize_band}.run();
  return residual;
}

void pack(const Tile& tile, MatrixView<const float> matrix, float* out) {
  std::fill_n(out, tile.blocks() * kBlockValues, 0);
  for_each_run(tile, [&](auto i, auto j, auto at, auto length) {
    std::copy_n(matrix[i] + j, length, out + at);
  });
}

}  // namespace thinwire::low_rank
