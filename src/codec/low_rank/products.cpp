#include "codec/low_rank/products.h"

#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/low_rank/products.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

using namespace low_rank;

// SSE4 has no fused multiply-add.
#if THINWIRE_HAS_VECTORS && HWY_TARGET != HWY_SSE4

// How far memory is fetched ahead. A block takes about as long as a miss.
constexpr std::size_t kBlocksAhead = 6;

// These kernels are bound by arithmetic, so unlike the formats' they take the widest vectors.
constexpr hn::CappedTag<float, kWidth> kWide;
constexpr std::size_t kWideLanes = hn::MaxLanes(kWide);
using Wide = hn::Vec<decltype(kWide)>;
// With one vector to a row, a single block has too few sums to keep the multipliers busy.
constexpr std::size_t kTogether = kWideLanes == kWidth ? 2 : 1;

// Sums of outer products for some blocks side by side, held in registers.
template <std::size_t kRows, std::size_t kColumns, std::size_t kBlocks = 1>
struct Sums {
  static constexpr hn::CappedTag<float, kColumns> kTag{};
  static constexpr std::size_t kStep = hn::MaxLanes(kTag);
  static constexpr std::size_t kVectors = kColumns / kStep;
  using Vector = hn::Vec<decltype(kTag)>;

  HWY_INLINE Sums() {
    each([](auto, auto, auto, Vector& sum) HWY_ATTR { sum = hn::Zero(kTag); });
  }

  /// Adds `x[i * x_stride] * y[block * y_stride + j]` at row i and column j of each block.
  HWY_INLINE void add(const float* x, std::size_t x_stride, const float* y,
                      std::size_t y_stride = 0) {
    Vector ys[kBlocks * kVectors];
    for (std::size_t v = 0; v < std::size(ys); ++v)
      ys[v] = hn::LoadU(kTag, y + v / kVectors * y_stride + v % kVectors * kStep);
    each([&](auto block, auto i, auto j, Vector& sum) HWY_ATTR {
      sum = hn::MulAdd(hn::Set(kTag, x[i * x_stride]), ys[block * kVectors + j / kStep], sum);
    });
  }

  HWY_INLINE void add_to(Blocks<float> out) {
    each([&](auto block, auto i, auto j, Vector& sum) HWY_ATTR {
      hn::StoreU(hn::LoadU(kTag, out.at(block, i) + j) + sum, kTag, out.at(block, i) + j);
    });
  }

  template <class Visit>
  HWY_INLINE void each(Visit visit) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (std::size_t v = 0; v < kBlocks * kVectors; ++v)
        visit(v / kVectors, i, v % kVectors * kStep, sums[i][v]);
    }
  }

  Vector sums[kRows][kBlocks * kVectors];
};

// Calls `visit(first, count)`, where `count` is a constant's type.
template <class Visit>
HWY_INLINE void in_groups(std::size_t blocks, Visit visit) {
  std::size_t first = 0;
  for (; first + kTogether <= blocks; first += kTogether) visit(first, hwy::SizeTag<kTogether>());
  if (kTogether > 1 && first < blocks) visit(first, hwy::SizeTag<1>());
}

// Each row of a block is a cache line.
template <class T>
HWY_INLINE void fetch_ahead(Blocks<T> blocks, std::size_t block) {
#pragma GCC unroll 8
  for (std::size_t i = 0; i < kStrip; ++i) {
    prefetch_ahead(blocks.at(block, i), kBlocksAhead * blocks.next_block * sizeof(float));
  }
}

template <std::size_t kBlocks>
HWY_INLINE void add_outer(const Outer& outer, std::size_t first,
                          Sums<kStrip, kWidth, kBlocks>& sums) {
  const std::size_t panel = outer.rank * kWidth;
#pragma GCC unroll 4
  for (std::size_t k = 0; k < outer.rank; ++k)
    sums.add(outer.p + k * kStrip, 1, outer.q + first * panel + k * kWidth, panel);
}

template <bool kStream>
HWY_INLINE void store(Wide values, float* out) {
  kStream ? hn::Stream(values, kWide, out) : hn::StoreU(values, kWide, out);
}

template <bool kStream, std::size_t kBlocks>
HWY_INLINE void expand_blocks(const Expand& job, std::size_t first, hwy::SizeTag<kBlocks>) {
  for (std::size_t block = 0; !kStream && block < kBlocks; ++block)
    fetch_ahead(job.out, first + block);
  Sums<kStrip, kWidth, kBlocks> sums;
  add_outer(job.outer, first, sums);
  sums.each([&](auto block, auto i, auto j, Wide& sum)
                HWY_ATTR { store<kStream>(sum, job.out.at(first + block, i) + j); });
}

template <bool kStream>
void expand_as(const Expand job) {
  in_groups(job.blocks,
            [&](auto first, auto count) HWY_ATTR { expand_blocks<kStream>(job, first, count); });
}

void expand(Expand job) {
  // Several rows are written at once, which bypasses the cache well only in whole lines.
  const bool lines =
      reinterpret_cast<std::uintptr_t>(job.out.data) % 64 == 0 && job.out.next_row % kWidth == 0;
  job.write == Write::kStream&& lines ? expand_as<true>(job) : expand_as<false>(job);
}

// Calls `between(i)` for each row of the block, spread over the time that it takes.
template <std::size_t kColumns, class Between>
HWY_INLINE void project_block(const float* a, Rows<const float> q, Rows<float> p, Between between) {
  Sums<kStrip, kColumns> sums;
#pragma GCC unroll 1  // Unrolled, it would shuffle `a` in registers instead of loading it.
  for (std::size_t j = 0; j < kWidth; j += 2) {
    if (j < 2 * kStrip) between(j / 2);
    sums.add(a + j, kWidth, q[j]);
    sums.add(a + j + 1, kWidth, q[j + 1]);
  }
  sums.add_to(Blocks<float>::in(p));
}

template <bool kStream, std::size_t kBlocks>
HWY_INLINE void project_blocks(const Project& job, std::size_t first, hwy::SizeTag<kBlocks>) {
  alignas(64) float blocks[kBlocks * kBlock];
  for (std::size_t block = 0; block < kBlocks; ++block) fetch_ahead(job.x, first + block);
  Sums<kStrip, kWidth, kBlocks> sent;
  add_outer(job.sent, first, sent);
  sent.each([&](auto block, auto i, auto j, Wide& sum) HWY_ATTR {
    const std::size_t at = block * kBlock + i * kWidth + j;
    const Wide owed = hn::Load(kWide, job.before + first * kBlock + at) - sum;
    hn::Store(hn::LoadU(kWide, job.x.at(first + block, i) + j) + owed, kWide, blocks + at);
  });

  for (std::size_t block = first; block < first + kBlocks; ++block) {
    const float* const a = blocks + (block - first) * kBlock;
    // Memory's work is spread over both products, so that neither it nor the multipliers idle.
    const auto move_row = [&](std::size_t i) HWY_ATTR {
      const std::size_t row = i * kWidth;
      float* const out = job.a + block * kBlock + row;
      prefetch_ahead(job.before + block * kBlock + row, kBlocksAhead * kBlock * sizeof(float));
      if (!kStream) prefetch_ahead(out, kBlocksAhead * kBlock * sizeof(float));
      for (std::size_t v = 0; v < kWidth; v += kWideLanes)
        store<kStream>(hn::Load(kWide, a + row + v), out + v);
    };
    const Rows<const float> q = job.q.from(block * kWidth, 0);
    // A first group of 8 columns or 16 leaves only whole groups of 16.
    std::size_t k = job.p.stride % 16 == 0 ? 16 : 8;
    k == 16 ? project_block<16>(a, q, job.p, move_row) : project_block<8>(a, q, job.p, move_row);
    for (; k < job.p.stride; k += 16)
      project_block<16>(a, q.from(0, k), job.p.from(0, k), [](auto) {});
  }
}

template <bool kStream>
void project_as(const Project job) {
  in_groups(job.blocks,
            [&](auto first, auto count) HWY_ATTR { project_blocks<kStream>(job, first, count); });
}

void project(Project job) {
  job.write == Write::kStream ? project_as<true>(job) : project_as<false>(job);
}

// Rows `k` on of some blocks' panels.
template <std::size_t kRows, std::size_t kBlocks>
HWY_INLINE void project_back_rows(const ProjectBack& job, std::size_t first, std::size_t k,
                                  hwy::SizeTag<kBlocks>) {
  Sums<kRows, kWidth, kBlocks> sums;
  const float* const a = job.a + first * kBlock;
#pragma GCC unroll 6
  for (std::size_t i = 0; i < kStrip; ++i) {
    for (std::size_t block = 0; block < kBlocks; ++block)
      prefetch_ahead(a + block * kBlock + i * kWidth);
    sums.add(job.p + k * kStrip + i, kStrip, a + i * kWidth, kBlock);
  }
  sums.add_to({job.q + (first * job.rank + k) * kWidth, kWidth, job.rank * kWidth});
}

void project_back(ProjectBack job) {
  in_groups(job.blocks, [&](auto first, auto count) HWY_ATTR {
    // Fewer than four rows would leave the multipliers waiting for each other.
    std::size_t k = 0;
    for (; k + 6 <= job.rank && k + 8 != job.rank; k += 6)
      project_back_rows<6>(job, first, k, count);
    for (; k + 4 <= job.rank; k += 4) project_back_rows<4>(job, first, k, count);
    for (; k < job.rank; ++k) project_back_rows<1>(job, first, k, count);
  });
}

HWY_INLINE void transpose_4x4(Rows<const float> from, Rows<float> to) {
  constexpr hn::Full128<float> kQuad;
  const auto zip = [&](auto a, auto b) HWY_ATTR {
    return std::pair(hn::InterleaveLower(kQuad, a, b), hn::InterleaveUpper(kQuad, a, b));
  };
  const auto [a, b] = zip(hn::LoadU(kQuad, from[0]), hn::LoadU(kQuad, from[2]));
  const auto [c, d] = zip(hn::LoadU(kQuad, from[1]), hn::LoadU(kQuad, from[3]));
  hn::StoreU(zip(a, c).first, kQuad, to[0]);
  hn::StoreU(zip(a, c).second, kQuad, to[1]);
  hn::StoreU(zip(b, d).first, kQuad, to[2]);
  hn::StoreU(zip(b, d).second, kQuad, to[3]);
}

void transpose(Rows<const float> from, std::size_t rows, std::size_t columns, Rows<float> to) {
  const std::size_t bottom = rows / 4 * 4;
  const std::size_t right = columns / 4 * 4;
  for (std::size_t top = 0; top < bottom; top += kWidth) {
    for (std::size_t j = 0; j < right; j += 4) {
      for (std::size_t i = top; i < std::min(top + kWidth, bottom); i += 4) {
        transpose_4x4(from.from(i, j), to.from(j, i));
      }
    }
  }
  reference::transpose(from.from(0, right), bottom, columns - right, to.from(right, 0));
  reference::transpose(from.from(bottom, 0), rows - bottom, columns, to.from(0, bottom));
}

constexpr hn::CappedTag<double, 4> kF64;
constexpr std::size_t kDoubles = hn::MaxLanes(kF64);

double dot(std::span<const double> a, std::span<const double> b) {
  hn::Vec<decltype(kF64)> sums[kDotLanes / kDoubles];
  for (auto& sum : sums) sum = hn::Zero(kF64);
  for (std::size_t i = 0; i < a.size();) {
    for (auto& sum : sums) {
      sum = sum + hn::LoadU(kF64, &a[i]) * hn::LoadU(kF64, &b[i]);
      i += kDoubles;
    }
  }
  double lanes[kDotLanes];
  for (std::size_t v = 0; v < std::size(sums); ++v) hn::StoreU(sums[v], kF64, lanes + v * kDoubles);
  return reference::add_lanes(lanes);
}

void subtract_scaled(std::span<double> a, std::span<const double> b, double gain) {
  const auto gains = hn::Set(kF64, gain);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < a.size(); i += kDoubles) {
    hn::StoreU(hn::LoadU(kF64, &a[i]) - hn::LoadU(kF64, &b[i]) * gains, kF64, &a[i]);
  }
}

constexpr Kernels kKernels{expand, project, project_back, transpose, dot, subtract_scaled};
const Kernels* kernels() { return &kKernels; }

#else
const Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

const low_rank::Kernels& best() {
  using namespace low_rank::reference;
  static constexpr low_rank::Kernels kReference{expand,    project, project_back,
                                                transpose, dot,     subtract_scaled};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

}  // namespace

namespace low_rank {

void run(const Expand& job) { best().expand(job); }
void run(const Project& job) { best().project(job); }
void run(const ProjectBack& job) { best().project_back(job); }
void transpose(Rows<const float> from, std::size_t rows, std::size_t columns, Rows<float> to) {
  best().transpose(from, rows, columns, to);
}
double dot(std::span<const double> a, std::span<const double> b) { return best().dot(a, b); }
void subtract_scaled(std::span<double> a, std::span<const double> b, double gain) {
  best().subtract_scaled(a, b, gain);
}

}  // namespace low_rank
}  // namespace thinwire
#endif  // HWY_ONCE
