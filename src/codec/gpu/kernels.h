#pragma once

// The arguments of every CUDA kernel, one struct for each. The kernels' code is in kernels/, and
// compiles both for a GPU and for the emulator that the tests use.

#include <cstddef>
#include <cstdint>
#include <variant>

#include "codec/gpu/scheme.h"
#include "thinwire/core/tensor.h"

namespace thinwire::gpu {

/// The number of values in a tile, which one thread block processes. Formats with longer blocks
/// have no kernel.
inline constexpr int kTileSize = 4096;

/// Several independent `Step`s for one launch. The struct fits the 4 KiB that every device accepts
/// as kernel arguments.
struct StepBatch {
  static constexpr int kMaxJobs = 20;
  static constexpr int kMaxOperands = 64;

  struct Operand {
    /// Points to the job's first value. It is 4-byte aligned, unless the values are 16-bit.
    std::byte* bytes;
    std::uint64_t seed;
    Scheme scheme;
    float weight;
  };

  /// One `Step`, with the same meaning for fields of the same name.
  struct Job {
    std::uint64_t first;
    std::uint64_t count;
    /// Optional. The kernel sets it where `run(step)` would return false.
    std::uint32_t* non_finite;
    /// Optional. The kernel adds the checksum of `encoded` to it.
    std::uint64_t* checksum;
    std::uint64_t encoded_size;  ///< In bytes. Only the checksum needs it.
    std::uint32_t end_tile;      ///< The number of tiles in this job and all earlier ones.
    int divisor;
    float gain;
    float beta;
    // Indices into `operands`, or -1 for none. The inputs are consecutive.
    std::int8_t first_input;
    std::int8_t input_count;
    std::int8_t encoded;
    std::int8_t decoded;
    std::int8_t old_residual;
    std::int8_t new_residual;
    DType precision;
  };

  Job jobs[kMaxJobs];
  Operand operands[kMaxOperands];
};
static_assert(sizeof(StepBatch) <= 4096);

/// The kernel that runs a `StepBatch`. It supports each `Family` of formats up to `kInt`, and those
/// from `kFirst` to `kLast`. Leaving families out saves registers.
template <Family kFirst, Family kLast = kFirst>
struct StepKernel : StepBatch {
  static constexpr int kThreads = kTileSize / 8;

  static constexpr bool supports(Family family) {
    return family <= Family::kInt || (family >= kFirst && family <= kLast);
  }
};

/// Adds the `tile_math::checksum` of `size` bytes to `sum`.
struct Checksum {
  static constexpr int kThreads = 512;
  static constexpr std::size_t kBytes = 32768;  ///< Bytes per thread block.

  const std::byte* bytes;  ///< 4-byte aligned.
  std::uint64_t size;
  std::uint64_t* sum;
};

/// Copies a tensor of any strides to or from contiguous memory, one value per thread.
struct Repack {
  static constexpr int kThreads = 256;

  std::byte* strided;
  std::byte* packed;
  std::uint64_t count;
  int item_size;
  bool to_packed;
  int dimensions;
  std::int64_t shape[kMaxAxes];
  std::int64_t strides[kMaxAxes];
};

// The kernels of "lowrank" (PowerSGD). They add in the order that low_rank/products.h defines.
// low_rank/power_step.h explains the algorithm and its names.

/// Does the work of `low_rank::orthonormalize` in one thread block, on `count` vectors of `length`
/// values that lie `stride` apart.
struct Orthonormalize {
  static constexpr int kThreads = 512;

  float* vectors;
  std::uint64_t stride;
  std::uint64_t length;
  std::uint64_t count;
  double* work;              ///< Scratch for `count * (length + 2)` doubles.
  float* transposed;         ///< Optional. Also gets the result, as `length` rows of `count`.
  std::uint32_t* dependent;  ///< Set if any vector depends on the earlier ones.
};

/// Computes `pt = (a q)^T`, one entry per thread.
struct Project {
  static constexpr int kThreads = 128;

  const float* a;
  const float* q;
  float* pt;
  std::uint64_t stride;  ///< The row stride of `pt`.
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t rank;
};

/// Computes `qt = pt a`. A thread block computes `kColumns` columns of `kRanks` rows.
struct ProjectBack {
  static constexpr int kColumns = 32;
  static constexpr int kRanks = 8;
  static constexpr int kThreads = kColumns * kRanks;

  const float* a;
  const float* pt;
  float* qt;
  std::uint64_t p_stride;
  std::uint64_t q_stride;
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t rank;
};

/// Computes P Q^T from the factors' panels, one column of a strip per thread. The product is
/// written to `out` or, if that is null, subtracted from `residual`.
struct Reconstruct {
  static constexpr int kThreads = 256;

  const float* p;
  const float* q;
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t rank;
  DType precision;
  bool clamps;
  std::uint64_t first;  ///< The index of the first of the `count` values to compute.
  std::uint64_t count;
  std::byte* out;
  DType dtype;  ///< The dtype of `out`.
  float* residual;
  std::uint32_t* non_finite;
};

/// The arguments of any kernel. The type selects the kernel.
using Kernel =
    std::variant<StepKernel<Family::kInt>, StepKernel<Family::kEden>, StepKernel<Family::kLevel>,
                 StepKernel<Family::kTopK>, StepKernel<Family::kEden, Family::kTopK>, Checksum,
                 Repack, Orthonormalize, Project, ProjectBack, Reconstruct>;

}  // namespace thinwire::gpu
