#pragma once

// The kernels of "lowrank" (PowerSGD). They give the bits of codec/low_rank/products.h.

#include <cmath>

#include "codec/gpu/kernels/tile.h"
#include "codec/low_rank/products.h"

namespace thinwire::gpu {

using low_rank::kBlockColumns;
using low_rank::kBlockRows;

struct NoSharedMemory {};

struct OrthonormalizeSharedMemory {
  int scratch[Orthonormalize::kThreads / kWarpSize];
};

/// Computes `low_rank::dot` in each group of 16 lanes. An idle group passes a length of 0.
THINWIRE_DEVICE double dot(const double* a, const double* b, std::uint64_t length) {
  double sum = 0;
  THINWIRE_UNROLL_BY_4
  for (std::uint64_t i = thread_index() % low_rank::kDotLanes; i < length;
       i += low_rank::kDotLanes) {
    sum += a[i] * b[i];
  }
  return warp_sum<low_rank::kDotLanes>(sum);
}

/// Modified Gram-Schmidt. Each finished vector is projected out of all later vectors at once. That
/// is the same arithmetic as on the CPU, with the loops in another order.
THINWIRE_DEVICE void run(const Orthonormalize& job, OrthonormalizeSharedMemory& shared) {
  constexpr int kThreads = Orthonormalize::kThreads;
  constexpr int kLaneGroups = kThreads / low_rank::kDotLanes;
  const auto vector = [&](std::uint64_t number) { return job.work + number * job.length; };
  // The scratch holds the vectors in fp64, then their squared norms, then their dot products.
  double* const squares = vector(job.count);
  double* const projections = squares + job.count;
  const auto for_each_entry = [&](std::uint64_t first, std::uint64_t end, auto visit) {
    for (std::uint64_t number = first; number < end; ++number) {
      for (std::uint64_t i = thread_index(); i < job.length; i += kThreads) visit(number, i);
    }
    sync_block();
  };
  const auto dots = [&](std::uint64_t first, std::uint64_t end, auto other, double* out) {
    for (; first < end; first += kLaneGroups) {
      const std::uint64_t number =
          std::min<std::uint64_t>(first + thread_index() / low_rank::kDotLanes, end);
      const double sum = dot(vector(number), other(number), number < end ? job.length : 0);
      if (number < end && thread_index() % low_rank::kDotLanes == 0) out[number] = sum;
    }
    sync_block();
  };

  int non_finite = 0;
  for_each_entry(0, job.count, [&](auto number, auto i) {
    non_finite |= !is_finite(job.vectors[number * job.stride + i]);
    vector(number)[i] = job.vectors[number * job.stride + i];
  });
  non_finite = reduce_max(non_finite, kThreads, shared.scratch);
  dots(0, job.count, vector, squares);
  for (std::uint64_t current = 0; non_finite == 0 && current < job.count; ++current) {
    dots(current, current + 1, vector, projections);
    const double norm = std::sqrt(projections[current]);
    const bool independent = low_rank::is_independent(std::sqrt(squares[current]), norm);
    if (!independent && thread_index() == 0) *job.dependent = 1;
    const double gain = 1 / norm;
    for_each_entry(current, current + 1, [&](auto, auto i) {
      vector(current)[i] = independent ? vector(current)[i] * gain : 0;
    });
    if (!independent) continue;
    dots(
        current + 1, job.count, [&](auto) { return vector(current); }, projections);
    for_each_entry(current + 1, job.count, [&](auto number, auto i) {
      vector(number)[i] -= vector(current)[i] * projections[number];
    });
  }
  for_each_entry(0, job.count, [&](auto number, auto i) {
    const float value = non_finite != 0 ? +kNaN : static_cast<float>(vector(number)[i]);
    job.vectors[number * job.stride + i] = value;
    if (job.transposed != nullptr) job.transposed[i * job.count + number] = value;
  });
}

/// A dot product, summed as on the CPU: in chains of `kChain` fused multiply-adds, whose results
/// are then added in order.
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
  return canonical_nan(total + sum);
}

THINWIRE_DEVICE void run(const Project& job, NoSharedMemory& /*shared*/) {
  const std::uint64_t number = std::uint64_t{block_index()} * Project::kThreads + thread_index();
  const std::uint64_t row = number / job.rank;
  const std::uint64_t k = number % job.rank;
  if (row >= job.rows) return;
  job.pt[k * job.stride + row] =
      chained_sum<kBlockColumns>(job.a + row * job.columns, job.q + k, job.rank, job.columns);
}

THINWIRE_DEVICE void run(const ProjectBack& job, NoSharedMemory& /*shared*/) {
  const std::uint64_t groups = ceil_div(job.rank, ProjectBack::kRanks);
  const std::uint64_t column = block_index() / groups * ProjectBack::kColumns + lane_index();
  const std::uint64_t k = block_index() % groups * ProjectBack::kRanks + warp_index();
  if (column >= job.columns || k >= job.rank) return;
  job.qt[k * job.q_stride + column] =
      chained_sum<kBlockRows>(job.pt + k * job.p_stride, job.a + column, job.columns, job.rows);
}

THINWIRE_DEVICE void run(const Reconstruct& job, NoSharedMemory& /*shared*/) {
  const std::uint64_t number =
      std::uint64_t{block_index()} * Reconstruct::kThreads + thread_index();
  const std::uint64_t top = number / job.columns * kBlockRows;
  const std::uint64_t column = number % job.columns;
  if (top >= job.rows) return;
  const float* const p = job.p + top * job.rank;
  const float* const q =
      job.q + column / kBlockColumns * kBlockColumns * job.rank + column % kBlockColumns;
  float sums[kBlockRows] = {};
  THINWIRE_UNROLL_BY_4
  for (std::uint64_t k = 0; k < job.rank; ++k) {
    THINWIRE_UNROLL
    for (std::size_t i = 0; i < kBlockRows; ++i)
      sums[i] = std::fma(p[k * kBlockRows + i], q[k * kBlockColumns], sums[i]);
  }
  THINWIRE_UNROLL
  for (std::size_t i = 0; i < kBlockRows; ++i) {
    const std::uint64_t index = (top + i) * job.columns + column - job.first;
    // An index before `job.first` has wrapped round, so this test skips it too.
    if (index >= job.count) continue;
    const float sum = canonical_nan(sums[i]);
    const float value =
        job.clamps && job.precision == DType::kFloat16
            ? half::from_float16(half::encode_value(half::Kind::kClampedFloat16, sum))
            : round_to(job.precision, sum);
    if (job.out == nullptr) {
      job.residual[index] -= value;
      if (!is_finite(job.residual[index])) *job.non_finite = 1;
    } else if (job.dtype == DType::kFloat32) {
      at<float>(job.out + 4 * index) = value;
    } else {
      at<std::uint16_t>(job.out + 2 * index) =
          job.dtype == DType::kFloat16 ? half::to_float16(value) : half::to_bfloat16(value);
    }
  }
}

}  // namespace thinwire::gpu
