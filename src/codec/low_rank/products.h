#pragma once

// The three matrix products of PowerSGD, on blocks of 6 x 16 values, which fit the registers of
// AVX2. The functions in `reference` define the results. Every sum is a chain of fused
// multiply-adds in a fixed order, so that all processors get the same bits, which no BLAS promises.

#include <cmath>
#include <span>

#include "codec/low_rank/matrix.h"
#include "codec/scalar.h"

namespace thinwire::low_rank {

inline constexpr std::size_t kBlockRows = 6;
inline constexpr std::size_t kBlockColumns = 16;
inline constexpr std::size_t kBlockValues = kBlockRows * kBlockColumns;

/// A view of consecutive blocks from left to right. They are either packed one after another, or
/// part of a row-major matrix. Strides count values.
template <class T>
struct BlockView {
  static BlockView packed(T* data) { return {data, kBlockColumns, kBlockValues}; }
  static BlockView in(MatrixView<T> rows) { return {rows.data, rows.stride, kBlockColumns}; }

  T* at(std::size_t block, std::size_t row) const {
    return data + block * block_stride + row * row_stride;
  }

  T* data;
  std::size_t row_stride;
  std::size_t block_stride;
};

/// The parts of the factors that give consecutive blocks of P Q^T: the strip's panel of P^T, and
/// each block's panel of Q^T.
struct FactorPanels {
  const float* p = nullptr;
  const float* q = nullptr;
  std::size_t rank = 0;
};

/// Computes `out = P Q^T`. `write` is never `kAdd`.
struct Reconstruct {
  std::size_t blocks;
  FactorPanels panels;
  BlockView<float> out;
  Write write;
};

/// Computes `a = x + (before - P Q^T)` with the factors in `sent`, and then `p += a q`. `a` and
/// `before` are packed.
struct Project {
  std::size_t blocks;
  BlockView<const float> x;
  const float* before;
  FactorPanels sent;
  float* a;
  Write write;  ///< How `a` is written.
  MatrixView<const float> q;
  MatrixView<float> p;  ///< As wide as `q`, and padded in the same way.
};

/// Computes `q += p^T a`. `a` is packed, and `p` and `q` are panels as in `FactorPanels`.
struct ProjectBack {
  std::size_t blocks;
  const float* a;
  const float* p;
  float* q;
  std::size_t rank;
};

void run(const Reconstruct& job);
void run(const Project& job);
void run(const ProjectBack& job);

/// Sets `to[j][i] = from[i][j]`. `rows` and `columns` give the shape of `from`.
void transpose(MatrixView<const float> from, std::size_t rows, std::size_t columns,
               MatrixView<float> to);

/// The length of the vectors below must be a multiple of this. In `dot`, product i is added to
/// partial sum i mod `kDotLanes`.
inline constexpr std::size_t kDotLanes = 16;
double dot(std::span<const double> a, std::span<const double> b);
/// Computes `a[i] -= b[i] * gain`, rounding twice rather than fusing.
void subtract_scaled(std::span<double> a, std::span<const double> b, double gain);

/// Whether a vector is linearly independent of the earlier ones, to fp32 precision. `norm` is its
/// norm, and `remaining` is its norm after they are projected out.
constexpr bool is_independent(double norm, double remaining) { return remaining > 0x1p-23 * norm; }

struct Kernels {
  void (*reconstruct)(Reconstruct);
  void (*project)(Project);
  void (*project_back)(ProjectBack);
  decltype(&low_rank::transpose) transpose;
  decltype(&low_rank::dot) dot;
  decltype(&low_rank::subtract_scaled) subtract_scaled;
};

namespace reference {

/// Calls `visit(block, row, column)`.
template <class Visit>
void for_each_value(std::size_t blocks, std::size_t rows, std::size_t columns, Visit visit) {
  for (std::size_t block = 0; block < blocks; ++block) {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = 0; column < columns; ++column) visit(block, row, column);
    }
  }
}

/// One entry of P Q^T.
inline float entry(const FactorPanels& panels, std::size_t block, std::size_t row,
                   std::size_t column) {
  float sum = 0;
  for (std::size_t k = 0; k < panels.rank; ++k) {
    sum = std::fma(panels.p[k * kBlockRows + row],
                   panels.q[(block * panels.rank + k) * kBlockColumns + column], sum);
  }
  return sum;
}

inline void reconstruct(Reconstruct job) {
  for_each_value(job.blocks, kBlockRows, kBlockColumns, [&](auto block, auto i, auto j) {
    job.out.at(block, i)[j] = entry(job.panels, block, i, j);
  });
}

inline void project(Project job) {
  for_each_value(job.blocks, kBlockRows, kBlockColumns, [&](auto block, auto i, auto j) {
    const std::size_t at = block * kBlockValues + i * kBlockColumns + j;
    job.a[at] = job.x.at(block, i)[j] + (job.before[at] - entry(job.sent, block, i, j));
  });
  for_each_value(job.blocks, kBlockRows, job.p.stride, [&](auto block, auto i, auto k) {
    float sum = 0;
    for (std::size_t j = 0; j < kBlockColumns; ++j) {
      sum = std::fma(job.a[block * kBlockValues + i * kBlockColumns + j],
                     job.q[block * kBlockColumns + j][k], sum);
    }
    job.p[i][k] += sum;
  });
}

inline void project_back(ProjectBack job) {
  for_each_value(job.blocks, job.rank, kBlockColumns, [&](auto block, auto k, auto j) {
    float sum = 0;
    for (std::size_t i = 0; i < kBlockRows; ++i) {
      sum = std::fma(job.p[k * kBlockRows + i], job.a[block * kBlockValues + i * kBlockColumns + j],
                     sum);
    }
    job.q[(block * job.rank + k) * kBlockColumns + j] += sum;
  });
}

inline void transpose(MatrixView<const float> from, std::size_t rows, std::size_t columns,
                      MatrixView<float> to) {
  for_each_value(1, rows, columns, [&](auto /*block*/, auto i, auto j) { to[j][i] = from[i][j]; });
}

inline double dot(std::span<const double> a, std::span<const double> b) {
  double sums[kDotLanes] = {};
  for (std::size_t i = 0; i < a.size(); ++i) sums[i % kDotLanes] += a[i] * b[i];
  return tree_sum(sums);
}

inline void subtract_scaled(std::span<double> a, std::span<const double> b, double gain) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] -= b[i] * gain;
}

}  // namespace reference

}  // namespace thinwire::low_rank
