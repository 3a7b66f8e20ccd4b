// The SIMD kernels and the `Format` of sign, threshold1 and threshold2. signs.h has the layout.

#include "codec/formats/signs.h"

#include <cmath>
#include <limits>

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/options.h"
#include "codec/simd.h"
#include "codec/tile_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/signs.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

template <int kBits>
constexpr std::size_t kPerWord = 32 / kBits;

// Packs the lanes' codes into a word, with the last lane's in the lowest bits.
template <int kBits>
HWY_INLINE std::uint32_t codes_of(F32 values, F32 threshold) {
  const F32 x = hn::Reverse(kF32, values);
  if constexpr (kBits == 1) {
    return bits_of(kF32, x > threshold);
  } else {
    const I16 plus = hn::BitCast(kI16, hn::VecFromMask(kF32, x >= threshold));
    const I16 nonzero = hn::BitCast(kI16, hn::VecFromMask(kF32, hn::Abs(x) >= threshold));
    return bits_of(kI16, hn::MaskFromVec(hn::OddEven(nonzero, plus)));
  }
}

template <int kBits>
bool pack(std::span<const float> values, float threshold, std::byte* out) {
  const std::size_t simd_end = values.size() / kPerWord<kBits> * kPerWord<kBits>;
  I32 peak = hn::Zero(kI32);
  for (std::size_t first = 0; first < simd_end; first += kPerWord<kBits>, out += 4) {
    std::uint32_t word = 0;
    for (std::size_t i = first; i < first + kPerWord<kBits>; i += kLanes) {
      if (i % 16 == 0) prefetch_ahead(&values[i]);
      peak = hn::Max(peak, load_magnitude_bits(&values[i]));
      word <<= kLanes * kBits;
      word |= codes_of<kBits>(hn::LoadU(kF32, &values[i]), hn::Set(kF32, threshold));
    }
    store(out, __builtin_bswap32(word));
  }
  const bool finite = hn::AllTrue(kI32, peak < hn::Set(kI32, kInfinityBits));
  return signs::pack<kBits>(values.subspan(simd_end), threshold, out) && finite;
}

// Adds the old residual, writes the codes and stores the new residual, in one pass. It has the
// interface of a decoder, so that `decode_with` can pick how the residual is written.
template <int kBits>
struct FusedEncoder {
  template <Write kWrite>
  static void run(std::span<float> new_residual, const float* x, Residuals residuals,
                  float threshold, float level, std::byte* out, bool* finite) {
    const F32 thresholds = hn::Set(kF32, threshold);
    const F32 plus = hn::Set(kF32, level);
    const F32 minus = hn::Set(kF32, 0 - level);
    I32 peak = hn::Zero(kI32);
    for (std::size_t first = 0; first < new_residual.size(); first += kPerWord<kBits>, out += 4) {
      std::uint32_t word = 0;
      for (std::size_t i = first; i < first + kPerWord<kBits>; i += kLanes) {
        if (i % 16 == 0) prefetch_ahead(x + i);
        if (i % 16 == 0) prefetch_ahead(residuals.before + i);
        const F32 sum = hn::LoadU(kF32, x + i) +
                        hn::LoadU(kF32, residuals.before + i) * hn::Set(kF32, residuals.gain);
        word = word << (kLanes * kBits) | codes_of<kBits>(sum, thresholds);
        const F32 decoded = kBits == 1 ? hn::IfThenElse(sum > thresholds, plus, minus)
                                       : hn::IfThenElseZero(hn::Abs(sum) >= thresholds,
                                                            hn::CopySignToAbs(plus, sum));
        peak = hn::Max(peak, hn::BitCast(kI32, hn::Abs(sum - decoded)));
        put<kWrite>(sum - decoded, &new_residual[i]);
      }
      store(out, __builtin_bswap32(word));
    }
    *finite = hn::AllTrue(kI32, peak < hn::Set(kI32, kInfinityBits));
  }
};

template <int kBits>
bool encode_fused(std::span<const float> values, const Residuals& residuals, float threshold,
                  float level, std::byte* out) {
  bool finite = false;
  decode_with<FusedEncoder<kBits>>(residuals.write, {residuals.after, values.size()}, values.data(),
                                   residuals, threshold, level, out, &finite);
  return finite;
}

template <int kBits>
struct Decoder {
  // For each value in a word, a mask of the lowest bit of its code.
  static constexpr auto kLowBit = [] {
    std::array<std::int32_t, kPerWord<kBits>> bits{};
    for (std::size_t i = 0; i < bits.size(); ++i) {
      bits[i] = static_cast<std::int32_t>(1U << (i * kBits / 8 * 8 + 8 - kBits - i * kBits % 8));
    }
    return bits;
  }();

  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in, signs::Levels levels) {
    const std::size_t simd_end = out.size() / kPerWord<kBits> * kPerWord<kBits>;
    for (std::size_t first = 0; first < simd_end; first += kPerWord<kBits>, in += 4) {
      const I32 word = hn::Set(kI32, load<std::int32_t>(in));
      for (std::size_t i = 0; i < kPerWord<kBits>; i += kLanes) {
        const I32 low = hn::LoadU(kI32, &kLowBit[i]);
        F32 y = hn::IfThenElse(hn::RebindMask(kF32, hn::TestBit(word, low)),
                               hn::Set(kF32, levels.plus), hn::Set(kF32, levels.minus));
        if constexpr (kBits == 2) {
          const auto nonzero = hn::RebindMask(kF32, hn::TestBit(word, hn::ShiftLeft<1>(low)));
          y = hn::IfThenElse(nonzero, y, hn::Set(kF32, levels.zero));
        }
        put<kWrite>(y, &out[first + i]);
      }
    }
    signs::unpack<kBits>(in, levels, out.subspan(simd_end), kWrite);
  }
};

template <int kBits>
void unpack(const std::byte* in, signs::Levels levels, std::span<float> out, Write write) {
  decode_with<Decoder<kBits>>(write, out, in, levels);
}

const signs::Kernels* kernels(int bits) {
  static constexpr signs::Kernels kTable[] = {{pack<1>, unpack<1>, encode_fused<1>},
                                              {pack<2>, unpack<2>, encode_fused<2>}};
  return &kTable[bits - 1];
}

#else
const signs::Kernels* kernels(int /*bits*/) { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

constexpr std::size_t kDefaultSignBlock = 1024;
constexpr std::size_t kThresholdBlock = 4096;
constexpr float kDefaultThreshold = 0.5;

// "sign" computes each block's level from its values. "threshold1" and "threshold2", which are
// MXNet's schemes, have a fixed level that changes only with the loss scale.
template <int kBits>
class LevelFormat final : public BlockFormat {
 public:
  LevelFormat(std::size_t block, signs::LevelSource source, float threshold, float fixed_level = 0)
      : BlockFormat(block), source_(source), threshold_(threshold), fixed_level_(fixed_level) {}

  std::string name() const override {
    if (source_ == signs::LevelSource::kFixed) {
      return Term(cat("threshold", kBits))
          .with("threshold", threshold_, threshold_ != kDefaultThreshold)
          .text();
    }
    return Term("sign")
        .with("block", block_length(), block_length() != kDefaultSignBlock)
        .with("scale", "mean", source_ == signs::LevelSource::kMean)
        .text();
  }
  double nominal_bits() const override { return kBits; }
  FormatPtr scaled(float factor) const override {
    if (source_ != signs::LevelSource::kFixed) return nullptr;
    return std::make_shared<LevelFormat>(block_length(), source_, threshold_ * factor,
                                         fixed_level_ * factor);
  }
  bool describe(gpu::Scheme& scheme) const override {
    scheme = {.family = gpu::Family::kLevel,
              .bits = kBits,
              .variant = static_cast<std::uint8_t>(source_),
              .threshold = threshold_,
              .level = fixed_level_};
    return true;
  }

  bool encode_fused(std::span<const float> values, const Residuals& residuals,
                    std::byte* out) const override {
    const std::size_t block = block_length();
    if (best().encode_fused == nullptr || block > kMaxFusedBlock || values.size() % block != 0)
      return false;
    for (std::size_t i = 0; i < values.size(); i += block, out += block_bytes(block)) {
      const Residuals block_residuals{residuals.before + i, residuals.gain, residuals.after + i,
                                      residuals.write};
      const float level = level_of_sum(values.subspan(i, block), block_residuals);
      store(out, level);
      if (!best().encode_fused(values.subspan(i, block), block_residuals, threshold_, level,
                               out + sizeof level)) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr std::size_t kMaxFusedBlock = 4096;

  float level_of(std::span<const float> values) const {
    if (source_ == signs::LevelSource::kFixed) return fixed_level_;
    const double sum = source_ == signs::LevelSource::kMean ? tile_math::sum_of_magnitudes(values)
                                                            : tile_math::sum_of_squares(values);
    return signs::level_for(source_, sum, values.size());
  }

  // The level of `values` plus their residual.
  float level_of_sum(std::span<const float> values, const Residuals& residuals) const {
    if (source_ == signs::LevelSource::kFixed) return fixed_level_;
    alignas(64) float sum[kMaxFusedBlock];
    // This avoids `add_scaled`, which prefetches. Prefetching overlaps better with the next pass.
    for (std::size_t i = 0; i < values.size(); ++i) {
      sum[i] = values[i] + residuals.before[i] * residuals.gain;
    }
    return level_of({sum, values.size()});
  }

  std::size_t block_bytes(std::size_t count) const override {
    return sizeof(float) + signs::code_bytes<kBits>(count);
  }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    const bool finite = best().pack(values, threshold_, out + sizeof(float));
    store(out, finite ? level_of(values) : kNaN);
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    best().unpack(in + sizeof(float), signs::levels_of(load<float>(in)), out, write);
  }

  static const signs::Kernels& best() {
    static constexpr signs::Kernels kReference{signs::pack<kBits>, signs::unpack<kBits>};
    return choose(HWY_DYNAMIC_DISPATCH(kernels)(kBits), kReference);
  }

  signs::LevelSource source_;
  float threshold_;
  float fixed_level_;
};

}  // namespace

FormatPtr make_sign(const Options& options) {
  const auto block = options.power_of_two("block", 32, kMaxBlockLength).value_or(kDefaultSignBlock);
  const bool mean = options.either("scale", "rms", "mean");
  // The threshold is just below zero, so that zero counts as positive.
  return std::make_shared<LevelFormat<1>>(
      block, mean ? signs::LevelSource::kMean : signs::LevelSource::kRms,
      -std::numeric_limits<float>::denorm_min());
}

FormatPtr make_threshold1(const Options& options) {
  const auto any = [](float /*value*/) { return true; };
  const float threshold =
      options.number("threshold", "a finite number", any).value_or(kDefaultThreshold);
  return std::make_shared<LevelFormat<1>>(kThresholdBlock, signs::LevelSource::kFixed, threshold,
                                          1);
}

FormatPtr make_threshold2(const Options& options) {
  const auto is_positive = [](float value) { return value > 0; };
  const float threshold =
      options.number("threshold", "a positive number", is_positive).value_or(kDefaultThreshold);
  return std::make_shared<LevelFormat<2>>(kThresholdBlock, signs::LevelSource::kFixed, threshold,
                                          threshold);
}

}  // namespace thinwire
#endif  // HWY_ONCE
