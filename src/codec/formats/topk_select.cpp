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
// bit by bit, with no sorting and hardly a branch.
template <class Tag, class Key>
HWY_INLINE Key bar_for(Tag tag, std::span<const Key> keys, std::size_t k) {
  Key bar = 0;
  for (Key bit = Key{1} << (8 * sizeof(Key) - 2); bit > 0; bit >>= 1) {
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
  for (std::size_t i = 0; i < count; i += 2 * kLanes) {
    prefetch_ahead(&values[i]);
    const I16 top = narrow(hn::ShiftRight<16>(load_magnitude_bits(&values[i])),
                           hn::ShiftRight<16>(load_magnitude_bits(&values[i + kLanes])));
    hn::Store(top, kI16, tops + i);
    std::int16_t* group = maxima + (i & (groups - 1));
    hn::Store(hn::Max(top, hn::Load(kI16, group)), kI16, group);
  }
  const I16 too_low =
      hn::Set(kI16, bar_for(kI16, std::span<const std::int16_t>(maxima, groups), k) - 1);

  alignas(32) std::int32_t sizes[kLongestBlock + kLanes];
  std::size_t candidates = 0;
  for (std::size_t first = 0; first < count; first += kRun) {
    std::uint64_t reaching = 0;
    for (std::size_t i = 0; i < kRun; i += 2 * kLanes) {
      prefetch_ahead(&values[first + i], values.size_bytes());  // The next block.
      reaching |= std::uint64_t{bits_of(kI16, hn::Load(kI16, tops + first + i) > too_low)} << i;
    }
    for (; reaching != 0; reaching &= reaching - 1, ++candidates) {
      chosen[candidates] = first + std::countr_zero(reaching);
      sizes[candidates] = static_cast<std::int32_t>(magnitude_bits(values[chosen[candidates]]));
    }
  }
  hn::StoreU(hn::Zero(kI32), kI32, sizes + candidates);

  const std::span<const std::int32_t> keys(sizes, candidates);
  const std::int32_t bar = bar_for(kI32, keys, k);
  auto ties = static_cast<std::ptrdiff_t>(k - count_above(kI32, keys, bar));
  for (std::size_t i = 0, kept = 0; i < candidates; ++i) {
    chosen[kept] = chosen[i];
    ties -= sizes[i] == bar;
    kept += (sizes[i] > bar) | ((sizes[i] == bar) & (ties >= 0));
  }
}

const topk::Kernels* kernels() {
  static constexpr topk::Kernels kKernels{select};
  return &kKernels;
}

#else
const topk::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {
HWY_EXPORT(kernels);
}  // namespace

const topk::Kernels& topk::best() {
  static constexpr Kernels kReference{select};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

}  // namespace thinwire
#endif  // HWY_ONCE
