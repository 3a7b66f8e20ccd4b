#include "codec/formats/eden.h"

#include "codec/formats/formats.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/eden.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

using eden::kBlock;
using eden::kBlockBytes;
using eden::kSide;

// A row of a block is one 256-bit vector, or two 128-bit ones. The loops over rows are unrolled, so
// that every shift and index below is a constant.
constexpr std::size_t kWidth = 2 * kLanes;
constexpr std::size_t kVectors = kBlock / kWidth;
constexpr hn::RebindToUnsigned<decltype(kI16)> kU16;
using Block = I16[kVectors];

HWY_INLINE float sum_of_squares(const float* x) {
  constexpr std::size_t kSums = eden::kPartialSums / kLanes;
  F32 sums[kSums];
#pragma GCC unroll 64
  for (std::size_t v = 0; v < kBlock / kLanes; ++v) {
    const F32 value = hn::LoadU(kF32, x + v * kLanes);
    sums[v % kSums] = v < kSums ? value * value : sums[v % kSums] + value * value;
  }
  for (std::size_t half = kSums / 2; half > 0; half /= 2) {
    for (std::size_t v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  alignas(32) float lanes[kLanes];
  hn::Store(sums[0], kF32, lanes);
  return eden::fold(lanes, kLanes);
}

HWY_INLINE bool all_zero(const float* x) {
  F32 any = hn::Zero(kF32);
  for (std::size_t i = 0; i < kBlock; i += kLanes) any = hn::Or(any, hn::LoadU(kF32, x + i));
  return hn::AllTrue(kF32, any == hn::Zero(kF32));
}

// Applies the random signs of the values from number `i` on.
HWY_INLINE I16 flip(I16 values, const eden::Signs& signs, std::size_t i) {
  const I16 words = hn::BitCast(kI16, hn::LoadU(kU16, signs.data() + i % kSide));
  const I16 mask = hn::ShiftRight<15>(hn::ShiftLeftSame(words, 15 - static_cast<int>(i / kSide)));
  return (values ^ mask) - mask;
}

// A butterfly between the lanes of one vector. These come first, when no sum can saturate yet.
template <std::size_t kStride>
HWY_INLINE I16 butterfly(I16 values) {
  static constexpr auto kSign = [] {
    std::array<std::int16_t, kWidth> sign{};
    for (std::size_t i = 0; i < kWidth; ++i) sign[i] = (i & kStride) != 0 ? -1 : 1;
    return sign;
  }();
  const I16 own = values * hn::LoadU(kI16, kSign.data());
  if constexpr (kStride == 8) {
    return hn::SwapAdjacentBlocks(values) + own;
  } else {
    static constexpr auto kPartner = [] {
      std::array<std::uint8_t, 2 * kWidth> partner{};
      for (std::size_t i = 0; i < 2 * kWidth; ++i) partner[i] = (i ^ (2 * kStride)) % 16;
      return partner;
    }();
    return hn::TableLookupBytes(values, hn::BitCast(kI16, hn::LoadU(kU8, kPartner.data()))) + own;
  }
}

HWY_INLINE I16 hadamard_within(I16 values) {
  values = butterfly<4>(butterfly<2>(butterfly<1>(values)));
  if constexpr (kWidth > 8) values = butterfly<8>(values);
  return values;
}

HWY_INLINE void hadamard_across(Block& y) {
#pragma GCC unroll 5
  for (std::size_t stride = 1; stride < kVectors; stride *= 2) {
#pragma GCC unroll 32
    for (std::size_t v = 0; v < kVectors; ++v) {
      if ((v & stride) != 0) continue;
      const I16 first = y[v];
      y[v] = hn::SaturatedAdd(first, y[v + stride]);
      y[v + stride] = hn::SaturatedSub(first, y[v + stride]);
    }
  }
}

// Writes the codes, and returns the inner product of `y` with their levels.
template <int kBits>
HWY_INLINE std::int32_t quantize(const Block& y, std::byte* out) {
  constexpr const eden::Quantizer& kQuantizer = eden::kQuantizers[kBits];
  const I16 levels = hn::BitCast(kI16, hn::LoadDup128(kU8, kQuantizer.levels.data()));
  I32 overlap = hn::Zero(kI32);
  I32 overlap_rest = hn::Zero(kI32);
  for (std::size_t column = 0; column < kSide; column += kWidth) {
    hn::Vec<decltype(kU16)> words[kBits];
    for (auto& word : words) word = hn::Zero(kU16);
#pragma GCC unroll 16
    for (std::size_t row = 0; row < kSide; ++row) {
      const I16 value = y[(row * kSide + column) / kWidth];
      const I16 size = hn::Max(value, hn::SaturatedSub(hn::Zero(kI16), value));
      I16 level = hn::Zero(kI16);
#pragma GCC unroll 7
      for (std::size_t t = 0; t != eden::kThresholds<kBits>; ++t) {
        level -= hn::VecFromMask(kI16, size > hn::Set(kI16, kQuantizer.thresholds[t]));
      }
      // The high byte of each lane looks up entry 15, which is zero.
      const I16 rounded = hn::TableLookupBytes(levels, level | hn::Set(kI16, 0x0f00));
      overlap = hn::ReorderWidenMulAccumulate(kI32, size, rounded, overlap, overlap_rest);

      const auto code = hn::BitCast(kU16, level + level - hn::ShiftRight<15>(value));
      const int bit = static_cast<int>(row) * kBits;
      words[bit / 16] |= hn::ShiftLeftSame(code, bit % 16);
      if (bit % 16 + kBits > 16) words[bit / 16 + 1] |= hn::ShiftRightSame(code, 16 - bit % 16);
    }
    for (int w = 0; w < kBits; ++w) {
      hn::StoreU(words[w], kU16, as<std::uint16_t>(out) + w * kSide + column);
    }
  }
  return hn::GetLane(hn::SumOfLanes(kI32, overlap + overlap_rest));
}

// The levels of the values from number `i` on.
template <int kBits>
HWY_INLINE I16 dequantize(const std::byte* in, std::size_t i) {
  alignas(16) static constexpr auto kValues = [] {
    std::array<std::uint8_t, 16> values{};
    for (std::size_t code = 0; code < 16; ++code) values[code] = eden::value_of<kBits>(code);
    return values;
  }();
  const int bit = static_cast<int>(i / kSide) * kBits;
  const std::uint16_t* word = as<std::uint16_t>(in) + bit / 16 * kSide + i % kSide;
  auto code = hn::ShiftRightSame(hn::LoadU(kU16, word), bit % 16);
  if (bit % 16 + kBits > 16)
    code |= hn::ShiftLeftSame(hn::LoadU(kU16, word + kSide), 16 - bit % 16);
  // The table repeats, so bits of the next codes do no harm. Looking up into the high byte lets one
  // shift extend the sign.
  const I16 index = hn::BitCast(kI16, hn::ShiftLeft<8>(code & hn::Set(kU16, 0xf)));
  const I16 table = hn::BitCast(kI16, hn::LoadDup128(kU8, kValues.data()));
  return hn::ShiftRight<8>(hn::TableLookupBytes(table, index));
}

// What a block needs before its first vector can be rotated. It is a long chain of dependent steps,
// so it is worked out one block ahead.
struct Prelude {
  eden::Signs signs;
  float squares;
  float norm;
  float gain;
};

HWY_INLINE void prepare(const float* x, std::uint64_t seed, std::size_t block, Prelude& prelude) {
  prelude.signs = eden::signs_of(seed, block);
  prelude.squares = sum_of_squares(x);
  prelude.norm = std::sqrt(prelude.squares);
  prelude.gain = eden::kNorm / prelude.norm;
}

template <int kBits>
void encode(std::span<const float> values, Noise noise, std::byte* out) {
  const std::size_t blocks = values.size() / kBlock;
  const std::size_t first = noise.first / kBlock;
  const float* x = values.data();
  Prelude preludes[2];
  if (blocks > 0) prepare(x, noise.seed, first, preludes[0]);
  for (std::size_t b = 0; b < blocks; ++b, x += kBlock, out += kBlockBytes<kBits>) {
    if (b + 1 < blocks) prepare(x + kBlock, noise.seed, first + b + 1, preludes[(b + 1) % 2]);
    const Prelude& prelude = preludes[b % 2];
    if (HWY_UNLIKELY(!eden::in_range(prelude.squares))) {
      if (prelude.squares == 0 && all_zero(x)) {
        std::memset(out, 0, kBlockBytes<kBits>);
      } else {
        eden::encode_block<kBits>({x, kBlock}, prelude.signs, out);
      }
      continue;
    }
    const F32 gain = hn::Set(kF32, prelude.gain);
    Block y;
#pragma GCC unroll 32
    for (std::size_t i = 0; i < kBlock; i += kWidth) {
      prefetch_ahead(x + i);
      y[i / kWidth] = hadamard_within(flip(load_rounded(x + i, gain), prelude.signs, i));
    }
    hadamard_across(y);
    store(out, eden::scale_for(prelude.norm, quantize<kBits>(y, out + sizeof(float))));
  }
  const std::size_t done = blocks * kBlock;
  eden::encode<kBits>(values.subspan(done), {noise.seed, noise.first + done}, out);
}

template <int kBits>
struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in, Noise noise) {
    constexpr hn::Half<decltype(kI16)> kHalf;
    const std::size_t done = out.size() / kBlock * kBlock;
    for (std::size_t at = 0; at < done; at += kBlock, in += kBlockBytes<kBits>) {
      const eden::Signs signs = eden::signs_of(noise.seed, (noise.first + at) / kBlock);
      Block y;
#pragma GCC unroll 32
      for (std::size_t i = 0; i < kBlock; i += kWidth) {
        y[i / kWidth] = hadamard_within(dequantize<kBits>(in + sizeof(float), i));
      }
      hadamard_across(y);
      const F32 scale = hn::Set(kF32, load<float>(in));
#pragma GCC unroll 32
      for (std::size_t i = 0; i < kBlock; i += kWidth) {
        if constexpr (kWrite == Write::kSet) prefetch_ahead(&out[at + i]);
        const I16 sums = flip(y[i / kWidth], signs, i);
        const I32 low = hn::PromoteTo(kI32, hn::LowerHalf(kHalf, sums));
        const I32 high = hn::PromoteTo(kI32, hn::UpperHalf(kHalf, sums));
        put<kWrite>(hn::ConvertTo(kF32, low) * scale, &out[at + i]);
        put<kWrite>(hn::ConvertTo(kF32, high) * scale, &out[at + i + kLanes]);
      }
    }
    eden::decode<kBits>(in, {noise.seed, noise.first + done}, out.subspan(done), kWrite);
  }
};

template <int kBits>
void decode(const std::byte* in, Noise noise, std::span<float> out, Write write) {
  decode_with<Decoder<kBits>>(write, out, in, noise);
}

const eden::Kernels* kernels(int bits) {
  static constexpr eden::Kernels kTable[] = {{encode<1>, decode<1>},
                                             {encode<2>, decode<2>},
                                             {encode<3>, decode<3>},
                                             {encode<4>, decode<4>}};
  return &kTable[bits - 1];
}

#else
const eden::Kernels* kernels(int /*bits*/) { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

template <int kBits>
class EdenFormat final : public Format {
 public:
  std::string name() const override { return cat("eden", kBits); }
  std::size_t block_length() const override { return eden::kBlock; }
  double nominal_bits() const override { return kBits; }
  bool randomized() const override { return true; }
  std::size_t encoded_size(std::size_t count) const override {
    return ceil_div(count, eden::kBlock) * eden::kBlockBytes<kBits>;
  }
  bool describe(gpu::Scheme& scheme) const override {
    scheme = {.family = gpu::Family::kEden, .bits = kBits};
    return true;
  }
  void encode(std::span<const float> values, Noise noise, std::byte* out) const override {
    best().encode(values, noise, out);
  }
  void decode(const std::byte* in, Noise noise, std::span<float> out, Write write) const override {
    best().decode(in, noise, out, write);
  }

 private:
  static const eden::Kernels& best() {
    static constexpr eden::Kernels kReference{eden::encode<kBits>, eden::decode<kBits>};
    return choose(HWY_DYNAMIC_DISPATCH(kernels)(kBits), kReference);
  }
};

}  // namespace

FormatPtr make_eden(int bits) {
  switch (bits) {
    case 1:
      return std::make_shared<EdenFormat<1>>();
    case 2:
      return std::make_shared<EdenFormat<2>>();
    case 3:
      return std::make_shared<EdenFormat<3>>();
    default:
      return std::make_shared<EdenFormat<4>>();
  }
}

}  // namespace thinwire
#endif  // HWY_ONCE
