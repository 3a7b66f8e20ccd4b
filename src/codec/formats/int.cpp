// The SIMD kernels and the `Format` of int8 and int4. int.h has the layout.

#include "codec/formats/int.h"

#include "codec/formats/formats.h"
#include "codec/options.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/int.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

using integer::Grid;
using integer::Scheme;

constexpr std::size_t kRun = 32;  // The scalar reference handles blocks shorter than this.

// Encoding reads each block twice, and is faster with 512-bit vectors. Those hold as many floats as
// an `I16` holds codes.
constexpr hn::CappedTag<float, 2 * kLanes> kWide;
constexpr hn::RebindToSigned<decltype(kWide)> kWideInts;
constexpr hn::RebindToUnsigned<decltype(kWide)> kWideWords;
constexpr std::size_t kWideLanes = hn::MaxLanes(kWide);
using Wide = hn::Vec<decltype(kWide)>;
using WideInts = hn::Vec<decltype(kWideInts)>;

template <int kBits, bool kAsymmetric>
HWY_INLINE Grid grid_for(const float* x, const Scheme& scheme) {
  if constexpr (!kAsymmetric) {
    return integer::symmetric_grid<kBits>(peak_of(x, scheme.block), scheme.full_grid);
  } else {
    WideInts min_bits = hn::Set(kWideInts, ordered_bits(*x));
    WideInts max_bits = min_bits;
    for (std::size_t i = 0; i < scheme.block; i += kWideLanes) {
      const WideInts bits = hn::BitCast(kWideInts, hn::LoadU(kWide, x + i));
      const WideInts ordered =
          bits ^ (hn::ShiftRight<31>(bits) & hn::Set(kWideInts, kMagnitudeBits));
      min_bits = hn::Min(min_bits, ordered);
      max_bits = hn::Max(max_bits, ordered);
    }
    return integer::asymmetric_grid<kBits>(hn::GetLane(hn::MinOfLanes(kWideInts, min_bits)),
                                           hn::GetLane(hn::MaxOfLanes(kWideInts, max_bits)),
                                           scheme.full_grid);
  }
}

// The vector form of `integer::dither`. Each lane of `word` is a key plus an index.
HWY_INLINE Wide dither(hn::Vec<decltype(kWideWords)> word) {
  word = (word ^ hn::ShiftRight<16>(word)) * hn::Set(kWideWords, kFirstScramble);
  word = (word ^ hn::ShiftRight<13>(word)) * hn::Set(kWideWords, kSecondScramble);
  const WideInts odd = hn::ShiftRight<15>(hn::BitCast(kWideInts, word)) | hn::Set(kWideInts, 1);
  return hn::ConvertTo(kWide, odd) * hn::Set(kWide, 0x1p-17F);
}

HWY_INLINE I16 narrow_all(const WideInts (&parts)[2 * kLanes / kWideLanes]) {
#if HWY_MAX_BYTES > 32
  return hn::DemoteTo(kI16, parts[0]);
#else
  return narrow(parts[0], parts[1]);
#endif
}

template <int kBits>
HWY_INLINE void store_codes(I16 codes, std::byte* out) {
  if constexpr (kBits == 8) {
    constexpr hn::Rebind<std::int8_t, decltype(kI16)> kCodes;
    hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, as<std::int8_t>(out));
  } else {
    constexpr hn::Rebind<std::uint8_t, decltype(kI32)> kBytes;
    constexpr hn::RebindToUnsigned<decltype(kI32)> kU32;
    const auto pairs = hn::BitCast(kU32, codes & hn::Set(kI16, 0xf));
    const auto packed = (hn::ShiftLeft<4>(pairs) | hn::ShiftRight<16>(pairs)) & hn::Set(kU32, 0xff);
    hn::StoreU(hn::U8FromU32(packed), kBytes, as<std::uint8_t>(out));
  }
}

// Loads codes `i` to `i + kLanes` of a block.
template <int kBits>
HWY_INLINE I32 load_codes(const std::byte* codes, std::size_t i) {
  if constexpr (kBits == 8) {
    constexpr hn::Rebind<std::int8_t, decltype(kI32)> kCodes;
    return hn::PromoteTo(kI32, hn::LoadU(kCodes, as<std::int8_t>(codes) + i));
  } else {
    // Every lane gets the same eight codes, and shifts its own code to the top bits.
    alignas(32) static constexpr std::int32_t kToTop[] = {24, 28, 16, 20, 8, 12, 0, 4};
    const I32 eight = hn::Set(kI32, load<std::int32_t>(codes + i / 8 * 4));
    return hn::ShiftRight<28>(eight << hn::Load(kI32, kToTop + i % 8));
  }
}

template <int kBits, bool kAsymmetric, bool kStochastic>
void encode(std::span<const float> values, const Scheme& scheme, Noise noise, std::byte* out) {
  const std::size_t block = scheme.block;
  const std::size_t simd_end = values.size() / block * block;
  const I16 lowest = hn::Set(kI16, integer::min_code<kBits>(scheme));
  const I16 highest = hn::Set(kI16, integer::kMaxCode<kBits>);
  Grid next = simd_end > 0 ? grid_for<kBits, kAsymmetric>(values.data(), scheme) : Grid();
  for (std::size_t first = 0; first < simd_end; first += block, out += block * kBits / 8) {
    const float* x = &values[first];
    // The grid is computed one block ahead, so that its divisions overlap with packing this block.
    const Grid grid = next;
    if (first + block < simd_end) next = grid_for<kBits, kAsymmetric>(x + block, scheme);
    out = integer::store_grid(grid, scheme, out);
    if (grid.gain == 0) {
      std::memset(out, 0, block * kBits / 8);
      continue;
    }
    const Wide gain = hn::Set(kWide, grid.gain);
    const Wide centre = hn::Set(kWide, grid.centre);
    auto counter = hn::Iota(kWideWords, 0) + hn::Set(kWideWords, integer::block_key(noise, first));
    for (std::size_t i = 0; i < block; i += 2 * kLanes) {
      prefetch_ahead(x + i, std::max<std::size_t>(4096, 2 * block * sizeof(float)));
      WideInts parts[2 * kLanes / kWideLanes];
      for (std::size_t part = 0; part < std::size(parts); ++part) {
        const Wide value = hn::LoadU(kWide, x + i + part * kWideLanes);
        const Wide position = (kAsymmetric ? value - centre : value) * gain;
        parts[part] = to_nearest(kStochastic ? position + dither(counter) : position);
        counter += hn::Set(kWideWords, kWideLanes);
      }
      const I16 codes = hn::Clamp(narrow_all(parts), lowest, highest);
      store_codes<kBits>(codes, out + i * kBits / 8);
    }
  }
  integer::encode<kBits>(values.subspan(simd_end), scheme, {noise.seed, noise.first + simd_end},
                         out);
}

template <int kBits, bool kAsymmetric>
struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in, Scheme scheme) {
    const std::size_t block = scheme.block;
    float* y = out.data();
    for (const float* end = y + out.size() / block * block; y < end; y += block) {
      const F32 step = hn::Set(kF32, load<float>(in));
      const F32 centre = hn::Set(kF32, kAsymmetric ? load<float>(in + sizeof(float)) : 0);
      in += scheme.header_bytes();
      for (std::size_t run = 0; run < block; run += kRun, in += kRun * kBits / 8) {
        prefetch_ahead(in);
        for (std::size_t i = 0; i < kRun; i += kLanes) {
          const F32 offset = hn::ConvertTo(kF32, load_codes<kBits>(in, i)) * step;
          put<kWrite>(kAsymmetric ? offset + centre : offset, y + run + i);
        }
      }
    }
    integer::decode<kBits>(in, scheme, out.last(out.size() % block), kWrite);
  }
};

template <int kBits, bool kAsymmetric>
void decode(const std::byte* in, const Scheme& scheme, std::span<float> out, Write write) {
  decode_with<Decoder<kBits, kAsymmetric>>(write, out, in, scheme);
}

// Indexed by `asymmetric` and then by `stochastic`.
template <int kBits>
constexpr integer::Kernels kTable[2][2] = {
    {{encode<kBits, false, false>, decode<kBits, false>},
     {encode<kBits, false, true>, decode<kBits, false>}},
    {{encode<kBits, true, false>, decode<kBits, true>},
     {encode<kBits, true, true>, decode<kBits, true>}},
};

const integer::Kernels* kernels(int bits, const Scheme& scheme) {
  if (scheme.block < kRun) return nullptr;
  return &(bits == 4 ? kTable<4> : kTable<8>)[scheme.asymmetric][scheme.stochastic];
}

#else
const integer::Kernels* kernels(int /*bits*/, const integer::Scheme& /*scheme*/) { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

template <int kBits>
class IntFormat final : public Format {
 public:
  explicit IntFormat(const integer::Scheme& scheme) : scheme_(scheme) {}

  std::string name() const override {
    return Term(cat("int", kBits))
        .with("block", scheme_.block, scheme_.block != integer::Scheme().block)
        .with("mode", "asymmetric", scheme_.asymmetric)
        .with("grid", "full", scheme_.full_grid)
        .with("rounding", "stochastic", scheme_.stochastic)
        .text();
  }
  std::size_t block_length() const override { return scheme_.block; }
  double nominal_bits() const override { return kBits; }
  bool randomized() const override { return scheme_.stochastic; }
  std::size_t encoded_size(std::size_t count) const override {
    return scheme_.header_bytes() * ceil_div(count, scheme_.block) + ceil_div(count * kBits, 8);
  }
  bool describe(gpu::Scheme& scheme) const override {
    const int variant = scheme_.asymmetric | scheme_.full_grid << 1 | scheme_.stochastic << 2;
    scheme = {
        .family = gpu::Family::kInt, .bits = kBits, .variant = static_cast<std::uint8_t>(variant)};
    return true;
  }
  void encode(std::span<const float> values, Noise noise, std::byte* out) const override {
    best().encode(values, scheme_, noise, out);
  }
  void decode(const std::byte* in, Noise /*noise*/, std::span<float> out,
              Write write) const override {
    best().decode(in, scheme_, out, write);
  }

 private:
  const integer::Kernels& best() const {
    static constexpr integer::Kernels kReference{integer::encode<kBits>, integer::decode<kBits>};
    return choose(HWY_DYNAMIC_DISPATCH(kernels)(kBits, scheme_), kReference);
  }

  integer::Scheme scheme_;
};

}  // namespace

FormatPtr make_int(int bits, const Options& options) {
  const integer::Scheme scheme{
      .block = options.power_of_two("block", 8, 1 << 16).value_or(integer::Scheme().block),
      .asymmetric = options.either("mode", "symmetric", "asymmetric"),
      .full_grid = options.either("grid", "unclamped", "full"),
      .stochastic = options.either("rounding", "nearest", "stochastic"),
  };
  if (bits == 4) return std::make_shared<IntFormat<4>>(scheme);
  return std::make_shared<IntFormat<8>>(scheme);
}

}  // namespace thinwire
#endif  // HWY_ONCE
