// The SIMD kernels and the `Format` of fp16 and bf16. half.h has the layout.

#include "codec/formats/half.h"

#include "codec/formats/formats.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/half.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

using half::Kind;

#if THINWIRE_HAS_FP16

constexpr std::size_t kStride = 16;  // One cache line of floats.

// Returns each value's bf16 bits in the low half of its lane, sign-extended.
HWY_INLINE I32 to_bfloat16(F32 x) {
  const I32 bits = hn::BitCast(kI32, x);
  const I32 rounded = bits + hn::Set(kI32, 0x7fff) + (hn::ShiftRight<16>(bits) & hn::Set(kI32, 1));
  const I32 quiet = bits | hn::Set(kI32, 0x400000);
  return hn::ShiftRight<16>(hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(x)), quiet, rounded));
}

HWY_INLINE F32 clamp_finite(F32 x) {
  const F32 largest = hn::Set(kF32, half::kLargestFloat16);
  const F32 magnitude = hn::Abs(x);
  const auto too_large = hn::And(magnitude > largest, magnitude < hn::Inf(kF32));
  return hn::IfThenElse(too_large, hn::CopySignToAbs(largest, x), x);
}

template <Kind kKind>
void encode(std::span<const float> values, std::byte* out) {
  const std::size_t simd_end = values.size() / kStride * kStride;
  for (std::size_t line = 0; line < simd_end; line += kStride) {
    prefetch_ahead(&values[line]);
    prefetch_ahead(out + 2 * line);
    for (std::size_t i = line; i < line + kStride; i += 2 * kLanes) {
      F32 low = hn::LoadU(kF32, &values[i]);
      F32 high = hn::LoadU(kF32, &values[i + kLanes]);
      if constexpr (kKind == Kind::kBFloat16) {
        hn::StoreU(narrow(to_bfloat16(low), to_bfloat16(high)), kI16, as<std::int16_t>(out) + i);
      } else {
        if constexpr (kKind == Kind::kClampedFloat16) {
          low = clamp_finite(low);
          high = clamp_finite(high);
        }
        store_float16(low, out + 2 * i);
        store_float16(high, out + 2 * (i + kLanes));
      }
    }
  }
  half::encode<kKind>(values.subspan(simd_end), out + 2 * simd_end);
}

template <Kind kKind>
struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in) {
    const std::size_t simd_end = out.size() / kStride * kStride;
    for (std::size_t line = 0; line < simd_end; line += kStride) {
      prefetch_ahead(in + 2 * line);
      for (std::size_t i = line; i < line + kStride; i += kLanes) {
        if constexpr (kKind == Kind::kBFloat16) {
          const auto words = hn::LoadU(kWords, as<std::uint16_t>(in) + i);
          put<kWrite>(hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kI32, words))), &out[i]);
        } else {
          put<kWrite>(load_float16(in + 2 * i), &out[i]);
        }
      }
    }
    half::decode<kKind>(in + 2 * simd_end, out.subspan(simd_end), kWrite);
  }
};

template <Kind kKind>
void decode(const std::byte* in, std::span<float> out, Write write) {
  decode_with<Decoder<kKind>>(write, out, in);
}

const half::Kernels* kernels(Kind kind) {
  static constexpr half::Kernels kTable[] = {
      {encode<Kind::kFloat16>, decode<Kind::kFloat16>},
      {encode<Kind::kClampedFloat16>, decode<Kind::kFloat16>},
      {encode<Kind::kBFloat16>, decode<Kind::kBFloat16>},
  };
  return &kTable[static_cast<int>(kind)];
}

#else
const half::Kernels* kernels(Kind /*kind*/) { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

template <half::Kind kKind>
class HalfFormat final : public Format {
 public:
  std::string name() const override { return kKind == half::Kind::kBFloat16 ? "bf16" : "fp16"; }
  std::size_t block_length() const override { return 1; }
  double nominal_bits() const override { return 16; }
  std::size_t encoded_size(std::size_t count) const override { return 2 * count; }
  bool describe(gpu::Scheme& scheme) const override {
    scheme = {.family = gpu::Family::kHalf, .variant = static_cast<std::uint8_t>(kKind)};
    return true;
  }
  void encode(std::span<const float> values, Noise /*noise*/, std::byte* out) const override {
    best().encode(values, out);
  }
  void decode(const std::byte* in, Noise /*noise*/, std::span<float> out,
              Write write) const override {
    best().decode(in, out, write);
  }

 private:
  static const half::Kernels& best() {
    static constexpr half::Kernels kReference{half::encode<kKind>, half::decode<kKind>};
    return choose(HWY_DYNAMIC_DISPATCH(kernels)(kKind), kReference);
  }
};

}  // namespace

FormatPtr make_fp16(bool clamp) {
  if (clamp) return std::make_shared<HalfFormat<half::Kind::kClampedFloat16>>();
  return std::make_shared<HalfFormat<half::Kind::kFloat16>>();
}

FormatPtr make_bf16() { return std::make_shared<HalfFormat<half::Kind::kBFloat16>>(); }

}  // namespace thinwire
#endif  // HWY_ONCE
