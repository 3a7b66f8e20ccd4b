// The SIMD kernels and the `Format` of meanstd16. meanstd.h has the layout.

#include "codec/formats/meanstd.h"

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/options.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/meanstd.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_FP16

void normalize(std::span<const float> values, meanstd::Scale scale, std::byte* out) {
  const F32 mean = hn::Set(kF32, scale.mean);
  const F32 gain = hn::Set(kF32, 1 / scale.deviation);
  const std::size_t simd_end = values.size() / kLanes * kLanes;
  for (std::size_t i = 0; i < simd_end; i += kLanes) {
    // Prefetches the next block, since this loop reads only cached values.
    prefetch_ahead(&values[i], values.size_bytes());
    store_float16((hn::LoadU(kF32, &values[i]) - mean) * gain, out + 2 * i);
  }
  meanstd::normalize(values.subspan(simd_end), scale, out + 2 * simd_end);
}

struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in, meanstd::Scale scale) {
    const F32 mean = hn::Set(kF32, scale.mean);
    const F32 deviation = hn::Set(kF32, scale.deviation);
    const std::size_t simd_end = out.size() / kLanes * kLanes;
    for (std::size_t i = 0; i < simd_end; i += kLanes) {
      prefetch_ahead(in + 2 * i);
      put<kWrite>(load_float16(in + 2 * i) * deviation + mean, &out[i]);
    }
    meanstd::denormalize(in + 2 * simd_end, scale, out.subspan(simd_end), kWrite);
  }
};

void denormalize(const std::byte* in, meanstd::Scale scale, std::span<float> out, Write write) {
  decode_with<Decoder>(write, out, in, scale);
}

constexpr meanstd::Kernels kKernels{normalize, denormalize};
const meanstd::Kernels* kernels() { return &kKernels; }

#else
const meanstd::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

HWY_EXPORT(kernels);

const meanstd::Kernels& best() {
  static constexpr meanstd::Kernels kReference{meanstd::normalize, meanstd::denormalize};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

class MeanStdFormat final : public BlockFormat {
 public:
  MeanStdFormat(std::size_t block, bool explicit_block)
      : BlockFormat(block), explicit_block_(explicit_block) {}

  std::string name() const override {
    return Term("meanstd16").with("block", block_length(), explicit_block_).text();
  }
  double nominal_bits() const override { return 16; }
  // Makes each row along the last dimension one block.
  FormatPtr for_whole(const Shape& shape) const override {
    if (explicit_block_ || shape.empty()) return nullptr;
    const std::size_t row = std::clamp<std::size_t>(shape.back(), 1, kMaxBlockLength);
    return std::make_shared<MeanStdFormat>(row, /*explicit_block=*/false);
  }

 private:
  using Scale = meanstd::Scale;

  std::size_t block_bytes(std::size_t count) const override { return sizeof(Scale) + 2 * count; }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    store(out, meanstd::encode_row(values, out + sizeof(Scale)));
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    meanstd::decode_row(in + sizeof(Scale), load<Scale>(in), out, write);
  }

  bool explicit_block_;  // Whether the user chose the block length.
};

}  // namespace

meanstd::Scale meanstd::encode_row(std::span<const float> values, std::byte* out) {
  const Scale scale = scale_of(values);
  if (is_finite(scale.mean)) {
    best().normalize(values, scale, out);
  } else {
    std::memset(out, 0, 2 * values.size());
  }
  return scale;
}

void meanstd::decode_row(const std::byte* in, Scale scale, std::span<float> out, Write write) {
  best().denormalize(in, scale, out, write);
}

FormatPtr make_meanstd16(const Options& options) {
  const auto block = options.power_of_two("block", 8, kMaxBlockLength);
  return std::make_shared<MeanStdFormat>(block.value_or(4096), block.has_value());
}

}  // namespace thinwire
#endif  // HWY_ONCE
