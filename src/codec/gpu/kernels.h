#pragma once

// The arguments of every kernel. kernels/ has their code, which compiles for a GPU and for the
// emulator that the tests use.

#include <cstddef>
#include <cstdint>
#include <variant>

#include "codec/gpu/scheme.h"
#include "thinwire/core/tensor.h"

namespace thinwire::gpu {

/// The values that one thread block works on. No format with longer blocks has a kernel.
inline constexpr int kTile = 4096;

/// Several independent `Step`s. They fit the 4 KiB that every device takes as arguments.
struct Steps {
  static constexpr int kMaxJobs = 20;
  static constexpr int kMaxOperands = 64;

  struct Operand {
    std::byte* bytes;  ///< Of the job's first value, and on a multiple of 4 unless they are 16-bit.
    std::uint64_t seed;
    Scheme scheme;
    float weight;
  };

  struct Job {
    std::uint64_t first;
    std::uint64_t count;
    std::uint32_t* trouble;   ///< If given, it is set where the step would return false.
    std::uint64_t* checksum;  ///< If given, it gains that of `encoded`.
    std::uint64_t encoded_size;
    std::uint32_t end_tile;  ///< Counting those of the jobs before.
    int divisor;
    float gain;
    float beta;
    // Places among the operands, or -1.
    std::int8_t first_input;
    std::int8_t inputs;
    std::int8_t encoded;
    std::int8_t decoded;
    std::int8_t before;
    std::int8_t after;
    DType precision;
  };

  Job jobs[kMaxJobs];
  Operand operands[kMaxOperands];
};
static_assert(sizeof(Steps) <= 4096);

/// The step kernel, with code for the families up to `kInt` and for those from `kFirst` to `kLast`.
template <Family kFirst, Family kLast = kFirst>
struct StepsOf : Steps {
  static constexpr int kThreads = kTile / 8;

  static constexpr bool knows(Family family) {
    return family <= Family::kInt || (family >= kFirst && family <= kLast);
  }
};

struct Checksum {
  static constexpr int kThreads = 512;
  static constexpr std::size_t kBytes = 32768;  ///< For each thread block.

  const std::byte* bytes;  ///< On a multiple of 4.
  std::uint64_t size;
  std::uint64_t* sum;
};

/// Copies a tensor of any strides to or from packed memory, a value for each thread.
struct Repack {
  static constexpr int kThreads = 256;

  std::byte* strided;
  std::byte* packed;
  std::uint64_t count;
  int item;
  bool to_packed;
  int axes;
  std::int64_t shape[kMaxAxes];
  std::int64_t strides[kMaxAxes];
};

// Those of "lowrank". Their sums run in the order of low_rank/products.h.

/// As `low_rank::orthonormalize`, in one thread block.
struct Orthonormalize {
  static constexpr int kThreads = 512;

  float* vectors;
  std::uint64_t stride;
  std::uint64_t length;
  std::uint64_t count;
  double* work;              ///< For `count` vectors, and then two numbers for each.
  float* transposed;         ///< If given, it gets the result too, in `length` rows of `count`.
  std::uint32_t* collapsed;  ///< Set if any vector depended on the earlier ones.
};

/// `pt = (a q)^T`, an entry for each thread.
struct Project {
  static constexpr int kThreads = 128;

  const float* a;
  const float* q;
  float* pt;
  std::uint64_t stride;  ///< Of `pt`.
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t rank;
};

/// `qt = pt a`. A thread block makes `kColumns` columns of `kRanks` rows.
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

/// P Q^T from its panels, a strip's column for each thread. It goes to `out`, or else is deducted
/// from `residual`.
struct Expand {
  static constexpr int kThreads = 256;

  const float* p;
  const float* q;
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t rank;
  DType precision;
  bool clamps;
  std::uint64_t first;  ///< Of the values that are wanted.
  std::uint64_t count;
  std::byte* out;
  DType dtype;
  float* residual;
  std::uint32_t* trouble;
};

using Kernel = std::variant<StepsOf<Family::kInt>, StepsOf<Family::kEden>, StepsOf<Family::kLevel>,
                            StepsOf<Family::kTopK>, StepsOf<Family::kEden, Family::kTopK>, Checksum,
                            Repack, Orthonormalize, Project, ProjectBack, Expand>;

}  // namespace thinwire::gpu
