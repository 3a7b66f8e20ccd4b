// The SIMD kernels and the `Format` of blockwise8. blockwise.h has the layout.

#include "codec/formats/blockwise.h"

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/blockwise.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

using blockwise::kRanges;

HWY_INLINE F32 look_up_range(const float (&table)[8], I32 index) {
  if constexpr (kLanes == 8) {
    return hn::TableLookupLanes(hn::LoadU(kF32, table), hn::IndicesFromVec(kF32, index));
  } else {
    return hn::GatherIndex(kF32, table, index);
  }
}

// Returns -1 in each lane whose magnitude is above the start of `range`, and 0 in the others.
HWY_INLINE I32 exceeds_start(F32 magnitude, int range) {
  const I32 start = hn::Set(kI32, std::bit_cast<std::int32_t>(kRanges.start[range]));
  return hn::VecFromMask(kI32, hn::BitCast(kI32, magnitude) > start);
}

// The vector form of `blockwise::code_of`, before `kZeroCode` is added.
HWY_INLINE I32 signed_ordinal(F32 x) {
  const F32 magnitude = hn::Abs(x);
  I32 range = hn::Zero(kI32);
  for (int next = 1; next < 8; ++next) range -= exceeds_start(magnitude, next);
  const F32 position =
      magnitude * look_up_range(kRanges.gain, range) + look_up_range(kRanges.offset, range);
  const I32 ordinal = to_nearest(hn::Min(position, look_up_range(kRanges.last, range))) -
                      exceeds_start(magnitude, 8);
  const I32 negative = hn::ShiftRight<31>(hn::BitCast(kI32, x));
  return (ordinal ^ negative) - negative;
}

float encode(std::span<const float> values, std::byte* codes) {
  if (values.size() % (2 * kLanes) != 0) return blockwise::encode(values, codes);
  const float scale = blockwise::scale_for(peak_of(values.data(), values.size()));
  if (!(scale > 0)) {
    std::memset(codes, blockwise::kZeroCode, values.size());
    return scale;
  }
  const F32 gain = hn::Set(kF32, 1 / scale);
  for (std::size_t i = 0; i < values.size(); i += 2 * kLanes) {
    prefetch_ahead(&values[i], values.size_bytes());
    const I16 ordinals = narrow(signed_ordinal(hn::LoadU(kF32, &values[i]) * gain),
                                signed_ordinal(hn::LoadU(kF32, &values[i + kLanes]) * gain));
    store_bytes(ordinals + hn::Set(kI16, blockwise::kZeroCode), codes + i);
  }
  return scale;
}

constexpr blockwise::Kernels kKernels{encode};
const blockwise::Kernels* kernels() { return &kKernels; }

#else
const blockwise::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

class BlockwiseFormat final : public BlockFormat {
 public:
  BlockwiseFormat() : BlockFormat(blockwise::kBlock) {}

  std::string name() const override { return "blockwise8"; }
  double nominal_bits() const override { return 8; }

 private:
  std::size_t block_bytes(std::size_t count) const override { return sizeof(float) + count; }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    store(out, blockwise::best().encode(values, out + sizeof(float)));
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    bins::best().look_up(in + sizeof(float), blockwise::kCodebook, load<float>(in), out, write);
  }
};

}  // namespace

const blockwise::Kernels& blockwise::best() {
  static constexpr Kernels kReference{encode};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

FormatPtr make_blockwise8() { return std::make_shared<BlockwiseFormat>(); }

}  // namespace thinwire
#endif  // HWY_ONCE
