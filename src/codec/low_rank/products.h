#pragma once

// The three thin products of PowerSGD, on blocks of 6 x 16 values: what the registers of AVX2 hold.
// The functions in `reference` define them. Every sum is a chain of fused multiply-adds in a fixed
// order, so that all processors get the same bits, which no BLAS promises.

#include <cmath>
#include <span>

#include "codec/format.h"
#include "codec/low_rank/matrix.h"

namespace thinwire::low_rank {

inline constexpr std::size_t kStrip = 6;  ///< The rows of a block.
inline constexpr std::size_t kWidth = 16;
inline constexpr std::size_t kBlock = kStrip * kWidth;

/// A run of blocks from left to right, wherever its values lie.
template <class T>
struct Blocks {
  static Blocks packed(T* data) { return {data, kWidth, kBlock}; }
  static Blocks in(Rows<T> rows) { return {rows.data, rows.stride, kWidth}; }

  T* at(std::size_t block, std::size_t row) const {
    return data + block * next_block + row * next_row;
  }

  T* data;
  std::size_t next_row;
  std::size_t next_block;
};

/// What makes a run of blocks of P Q^T: a strip's panel of P^T, and each block's of Q^T.
struct Outer {
  const float* p = nullptr;
  const float* q = nullptr;
  std::size_t rank = 0;
};

/// `out = P Q^T`. `write` is never `kAdd`.
struct Expand {
  std::size_t blocks;
  Outer outer;
  Blocks<float> out;
  Write write;
};

/// `a = x + (before - P Q^T)`, and then `p += a q`. `a` and `before` are packed.
struct Project {
  std::size_t blocks;
  Blocks<const float> x;
  const float* before;
  Outer sent;
  float* a;
  Write write;  ///< Of `a`.
  Rows<const float> q;
  Rows<float> p;  ///< As wide as `q`, and with its padding.
};

/// `q += p^T a`, where `a` is packed, and `p` and `q` are panels as in `Outer`.
struct ProjectBack {
  std::size_t blocks;
  const float* a;
  const float* p;
  float* q;
  std::size_t rank;
};

void run(const Expand& job);
void run(const Project& job);
void run(const ProjectBack& job);

/// `to[j][i] = from[i][j]`, where `from` has this many rows and columns.
void transpose(Rows<const float> from, std::size_t rows, std::size_t columns, Rows<float> to);

/// Vectors have a multiple of this many values. Value i joins partial sum i mod `kDotLanes`.
inline constexpr std::size_t kDotLanes = 16;
double dot(std::span<const double> a, std::span<const double> b);
/// `a[i] -= b[i] * gain`, rounded twice.
void subtract_scaled(std::span<double> a, std::span<const double> b, double gain);

/// Whether fp32 can tell that a vector of this norm, of which so much is `left` once the earlier
/// ones are taken out, does not depend on them.
constexpr bool is_independent(double norm, double left) { return left > 0x1p-23 * norm; }

struct Kernels {
  void (*expand)(Expand);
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

inline float entry(const Outer& outer, std::size_t block, std::size_t row, std::size_t column) {
  float sum = 0;
  for (std::size_t k = 0; k < outer.rank; ++k) {
    sum = std::fma(outer.p[k * kStrip + row], outer.q[(block * outer.rank + k) * kWidth + column],
                   sum);
  }
  return sum;
}

inline void expand(Expand job) {
  for_each_value(job.blocks, kStrip, kWidth, [&](auto block, auto i, auto j) {
    job.out.at(block, i)[j] = entry(job.outer, block, i, j);
  });
}

inline void project(Project job) {
  for_each_value(job.blocks, kStrip, kWidth, [&](auto block, auto i, auto j) {
    const std::size_t at = block * kBlock + i * kWidth + j;
    job.a[at] = job.x.at(block, i)[j] + (job.before[at] - entry(job.sent, block, i, j));
  });
  for_each_value(job.blocks, kStrip, job.p.stride, [&](auto block, auto i, auto k) {
    float sum = 0;
    for (std::size_t j = 0; j < kWidth; ++j) {
      sum = std::fma(job.a[block * kBlock + i * kWidth + j], job.q[block * kWidth + j][k], sum);
    }
    job.p[i][k] += sum;
  });
}

inline void project_back(ProjectBack job) {
  for_each_value(job.blocks, job.rank, kWidth, [&](auto block, auto k, auto j) {
    float sum = 0;
    for (std::size_t i = 0; i < kStrip; ++i) {
      sum = std::fma(job.p[k * kStrip + i], job.a[block * kBlock + i * kWidth + j], sum);
    }
    job.q[(block * job.rank + k) * kWidth + j] += sum;
  });
}

inline void transpose(Rows<const float> from, std::size_t rows, std::size_t columns,
                      Rows<float> to) {
  for_each_value(1, rows, columns, [&](auto /*block*/, auto i, auto j) { to[j][i] = from[i][j]; });
}

inline double add_lanes(double (&sums)[kDotLanes]) {
  for (std::size_t half = kDotLanes / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

inline double dot(std::span<const double> a, std::span<const double> b) {
  double sums[kDotLanes] = {};
  for (std::size_t i = 0; i < a.size(); ++i) sums[i % kDotLanes] += a[i] * b[i];
  return add_lanes(sums);
}

inline void subtract_scaled(std::span<double> a, std::span<const double> b, double gain) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] -= b[i] * gain;
}

}  // namespace reference

}  // namespace thinwire::low_rank
