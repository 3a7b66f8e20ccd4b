#pragma once

#include <cmath>

#include "codec/gpu/kernels/tile.h"
#include "codec/low_rank/products.h"

namespace thinwire::gpu {

using low_rank::kStrip;
using low_rank::kWidth;

struct NoMemory {};

struct BasisMemory {
  int spare[Orthonormalize::kThreads / kWarp];
};

/// As `low_rank::dot`, by each run of 16 lanes. One that has nothing to do passes a length of 0.
THINWIRE_DEVICE double dot(const double* a, const double* b, std::uint64_t length) {
  double sum = 0;
  THINWIRE_UNROLL_BY_4
  for (std::uint64_t i = thread_index() % low_rank::kDotLanes; i < length;
       i += low_rank::kDotLanes) {
    sum += a[i] * b[i];
  }
  return fold<low_rank::kDotLanes>(sum);
}

/// Each finished vector is taken out of all later ones at once. That is the CPU's arithmetic in
/// another order.
THINWIRE_DEVICE void run(const Orthonormalize& job, BasisMemory& memory) {
  constexpr int kThreads = Orthonormalize::kThreads;
  constexpr int kTeams = kThreads / low_rank::kDotLanes;
  const auto vector = [&](std::uint64_t number) { return job.work + number * job.length; };
  double* const squares = vector(job.count);
  double* const overlaps = squares + job.count;
  const auto for_each_value = [&](std::uint64_t first, std::uint64_t end, auto visit) {
    for (std::uint64_t number = first; number < end; ++number) {
      for (std::uint64_t i = thread_index(); i < job.length; i += kThreads) visit(number, i);
    }
    sync_block();
  };
  const auto dots = [&](std::uint64_t first, std::uint64_t end, auto other, double* out) {
    for (; first < end; first += kTeams) {
      const std::uint64_t number =
          std::min<std::uint64_t>(first + thread_index() / low_rank::kDotLanes, end);
      const double sum = dot(vector(number), other(number), number < end ? job.length : 0);
      if (number < end && thread_index() % low_rank::kDotLanes == 0) out[number] = sum;
    }
    sync_block();
  };

  int trouble = 0;
  for_each_value(0, job.count, [&](auto number, auto i) {
    trouble |= !is_finite(job.vectors[number * job.stride + i]);
    vector(number)[i] = job.vectors[number * job.stride + i];
  });
  trouble = largest(trouble, kThreads, memory.spare);
  dots(0, job.count, vector, squares);
  for (std::uint64_t done = 0; trouble == 0 && done < job.count; ++done) {
    dots(done, done + 1, vector, overlaps);
    const double norm = std::sqrt(overlaps[done]);
    const bool kept = low_rank::is_independent(std::sqrt(squares[done]), norm);
    if (!kept && thread_index() == 0) *job.collapsed = 1;
    const double gain = 1 / norm;
    for_each_value(done, done + 1,
                   [&](auto, auto i) { vector(done)[i] = kept ? vector(done)[i] * gain : 0; });
    if (!kept) continue;
    dots(
        done + 1, job.count, [&](auto) { return vector(done); }, overlaps);
    for_each_value(done + 1, job.count, [&](auto number, auto i) {
      vector(number)[i] -= vector(done)[i] * overlaps[number];
    });
  }
  for_each_value(0, job.count, [&](auto number, auto i) {
    const float value = trouble != 0 ? +kNaN : static_cast<float>(vector(number)[i]);
    job.vectors[number * job.stride + i] = value;
    if (job.transposed != nullptr) job.transposed[i * job.count + number] = value;
  });
}

/// Adds up chains of `kChain` fused multiply-adds.
template <std::size_t kChain>
THINWIRE_DEVICE float chained_sum(const float* x, const float* y, std::uint64_t y_stride,
                                  std::uint64_t length) {
  float total = 0;
  std::uint64_t first = 0;
  THINWIRE_UNROLL_BY_4
  for (; first + kChain <= length; first += kChain) {
    float sum = 0;
    THINWIRE_UNROLL
    for (std::size_t i = 0; i < kChain; ++i)
      sum = std::fma(x[first + i], y[(first + i) * y_stride], sum);
    total += sum;
  }
  float sum = 0;
  for (; first < length; ++first) sum = std::fma(x[first], y[first * y_stride], sum);
  return with_own_nan(total + sum);
}

THINWIRE_DEVICE void run(const Project& job, NoMemory& /*memory*/) {
  const std::uint64_t number = std::uint64_t{block_index()} * Project::kThreads + thread_index();
  const std::uint64_t row = number / job.rank;
  const std::uint64_t k = number % job.rank;
  if (row >= job.rows) return;
  job.pt[k * job.stride + row] =
      chained_sum<kWidth>(job.a + row * job.columns, job.q + k, job.rank, job.columns);
}

THINWIRE_DEVICE void run(const ProjectBack& job, NoMemory& /*memory*/) {
  const std::uint64_t groups = ceil_div(job.rank, ProjectBack::kRanks);
  const std::uint64_t column = block_index() / groups * ProjectBack::kColumns + lane_index();
  const std::uint64_t k = block_index() % groups * ProjectBack::kRanks + warp_index();
  if (column >= job.columns || k >= job.rank) return;
  job.qt[k * job.q_stride + column] =
      chained_sum<kStrip>(job.pt + k * job.p_stride, job.a + column, job.columns, job.rows);
}

THINWIRE_DEVICE void run(const Expand& job, NoMemory& /*memory*/) {
  const std::uint64_t number = std::uint64_t{block_index()} * Expand::kThreads + thread_index();
  const std::uint64_t top = number / job.columns * kStrip;
  const std::uint64_t column = number % job.columns;
  if (top >= job.rows) return;
  const float* const p = job.p + top * job.rank;
  const float* const q = job.q + column / kWidth * kWidth * job.rank + column % kWidth;
  float sums[kStrip] = {};
  THINWIRE_UNROLL_BY_4
  for (std::uint64_t k = 0; k < job.rank; ++k) {
    THINWIRE_UNROLL
    for (std::size_t i = 0; i < kStrip; ++i)
      sums[i] = std::fma(p[k * kStrip + i], q[k * kWidth], sums[i]);
  }
  THINWIRE_UNROLL
  for (std::size_t i = 0; i < kStrip; ++i) {
    const std::uint64_t place = (top + i) * job.columns + column - job.first;
    if (place >= job.count) continue;  // One before the first has wrapped round.
    const float sum = with_own_nan(sums[i]);
    const float value = job.clamps && job.precision == DType::kFloat16
                            ? half::from_float16(half::word_of(half::Kind::kClampedFloat16, sum))
                            : rounded(job.precision, sum);
    if (job.out == nullptr) {
      job.residual[place] -= value;
      if (!is_finite(job.residual[place])) *job.trouble = 1;
    } else if (job.dtype == DType::kFloat32) {
      at<float>(job.out + 4 * place) = value;
    } else {
      at<std::uint16_t>(job.out + 2 * place) =
          job.dtype == DType::kFloat16 ? half::to_float16(value) : half::to_bfloat16(value);
    }
  }
}

}  // namespace thinwire::gpu
