#include "codec/formats/topk.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/topk_select.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

using topk::kLongestBlock;

constexpr std::size_t kRun = 64;  // Values to a word of comparisons.

// Fetches the next block a few lines at a time, while the choosing leaves memory idle.
class Lookahead {
 public:
  explicit Lookahead(std::span<const float> values) : values_(values) {}

  HWY_INLINE void fetch(int lines) {
    for (; lines > 0; --lines, done_ += 64) {
      prefetch_ahead(values_.data(), values_.size_bytes() + std::min(done_, values_.size_bytes()));
    }
  }

 private:
  std::span<const float> values_;
  std::size_t done_ = 0;
};

// Keys are not negative, and zeros pad them to whole vectors.
template <class Tag, class Key>
HWY_INLINE std::size_t count_above(Tag tag, std::span<const Key> keys, Key limit) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < keys.size(); i += hn::MaxLanes(tag)) {
    count += hn::CountTrue(tag, hn::Load(tag, &keys[i]) > hn::Set(tag, limit));
  }
  return count;
}

// A bar that exactly k keys reach, or where ties rule that out, the k-th largest key. It is built
// bit by bit, with no sorting and hardly a branch. `all` has every bit that any key has.
template <class Tag, class Key>
HWY_INLINE Key bar_for(Tag tag, std::span<const Key> keys, unsigned all, std::size_t k,
                       Lookahead& next) {
  Key bar = 0;
  for (Key bit = std::bit_floor(all); bit > 0; bit >>= 1) {
    next.fetch(5);
    const std::size_t reaching = count_above<Tag, Key>(tag, keys, (bar | bit) - 1);
    bar |= reaching >= k ? bit : 0;
    if (reaching == k) break;
  }
  return bar;
}

// Among a few times k groups of values, the k-th largest maximum is a bar that all winners and few
// others reach. It is found from the top 16 bits alone. Only those few are then compared in full.
void select(std::span<const float> values, std::size_t k, std::uint16_t* chosen) {
  const std::size_t count = values.size();
  if (count % kRun != 0) return topk::select(values, k, chosen);

  alignas(32) std::int16_t tops[kLongestBlock];
  alignas(32) std::int16_t maxima[kLongestBlock];
  const std::size_t groups = std::clamp(std::bit_ceil(3 * k), kRun, kLongestBlock);
  std::fill_n(maxima, groups, 0);
  for (std::size_t first = 0; first < count; first += kRun) {
    const float* const x = &values[first];
    std::int16_t* const group = maxima + (first & (groups - 1));
    for (std::size_t i = 0; i < kRun; i += 2 * kLanes) {
      const auto words = [&](std::size_t at)
                             HWY_ATTR { return hn::BitCast(kI16, hn::LoadU(kF32, x + at)); };
      const I16 top = hn::ConcatOdd(kI16, words(i + kLanes), words(i)) & hn::Set(kI16, 0x7fff);
      hn::Store(top, kI16, tops + first + i);
      hn::Store(hn::Max(top, hn::Load(kI16, group + i)), kI16, group + i);
    }
  }
  Lookahead next(values);
  const int low_bar = bar_for(kI16, std::span<const std::int16_t>(maxima, groups), 0x7fff, k, next);

  // A bit for each candidate. Empty words are left out, so that no branch depends on the data.
  std::uint64_t words[kLongestBlock / kRun];
  std::uint16_t firsts[kLongestBlock / kRun];
  std::size_t filled = 0;
  for (std::size_t first = 0; first < count; first += kRun) {
    next.fetch(1);
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < kRun; i += 2 * kLanes) {
      const auto reaching = hn::Load(kI16, tops + first + i) > hn::Set(kI16, low_bar - 1);
      word |= std::uint64_t{bits_of(kI16, reaching)} << i;
    }
    words[filled] = word;
    firsts[filled] = first;
    filled += word != 0;
  }
  alignas(32) std::int32_t sizes[kLongestBlock + kLanes];
  std::size_t candidates = 0;
  unsigned all = 0;
  for (std::size_t w = 0; w < filled; w += words[w] == 0, ++candidates) {
    next.fetch(1);
    chosen[candidates] = firsts[w] + std::countr_zero(words[w]);
    // Measured from the first bar, they have fewer bits left to go through.
    sizes[candidates] =
        static_cast<std::int32_t>(magnitude_bits(values[chosen[candidates]])) - (low_bar << 16);
    all |= sizes[candidates];
    words[w] &= words[w] - 1;
  }
  hn::StoreU(hn::Zero(kI32), kI32, sizes + candidates);

  const std::span<const std::int32_t> keys(sizes, candidates);
  const std::int32_t bar = bar_for(kI32, keys, all, k, next);
  auto ties = static_cast<std::ptrdiff_t>(k - count_above(kI32, keys, bar));
  for (std::size_t i = 0, kept = 0; i < candidates; ++i) {
    chosen[kept] = chosen[i];
    ties -= sizes[i] == bar;
    kept += (sizes[i] > bar) | ((sizes[i] == bar) & (ties >= 0));
  }
}

constexpr topk::Kernels kKernels{select};
const topk::Kernels* kernels() { return &kKernels; }

#else
const topk::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {

HWY_EXPORT(kernels);

const topk::Kernels& topk::best() {
  static constexpr Kernels kReference{select};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

}  // namespace thinwire
#endif  // HWY_ONCE
