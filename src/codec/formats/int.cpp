#include "codec/formats/int.h"

#include "codec/formats/formats.h"
#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/int.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

using integer::block_bytes;

HWY_INLINE std::uint32_t peak_of(const float* x, std::size_t block) {
  const I32 magnitude = hn::Set(kI32, kMagnitudeBits);
  I32 even = hn::Zero(kI32);
  I32 odd = hn::Zero(kI32);
  for (std::size_t i = 0; i < block; i += 2 * kLanes) {
    even = hn::Max(even, hn::BitCast(kI32, hn::LoadU(kF32, x + i)) & magnitude);
    odd = hn::Max(odd, hn::BitCast(kI32, hn::LoadU(kF32, x + i + kLanes)) & magnitude);
  }
  return hn::GetLane(hn::MaxOfLanes(kI32, hn::Max(even, odd)));
}

template <int kBits>
HWY_INLINE void store_codes(I16 codes, std::byte* out) {
  if constexpr (kBits == 8) {
    constexpr hn::Rebind<std::int8_t, decltype(kI16)> kCodes;
    hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, as<std::int8_t>(out));
  } else {
    constexpr hn::RebindToUnsigned<decltype(kI32)> kPairs;
    constexpr hn::Rebind<std::uint8_t, decltype(kI32)> kBytes;
    const auto pairs = hn::BitCast(kPairs, codes & hn::Set(kI16, 0xf));
    const auto packed =
        (hn::ShiftLeft<4>(pairs) | hn::ShiftRight<16>(pairs)) & hn::Set(kPairs, 0xff);
    hn::StoreU(hn::U8FromU32(packed), kBytes, as<std::uint8_t>(out));
  }
}

// Codes `i` to `i + kLanes` of a block.
template <int kBits>
HWY_INLINE I32 load_codes(const std::byte* codes, std::size_t i) {
  if constexpr (kBits == 8) {
    constexpr hn::Rebind<std::int8_t, decltype(kI32)> kCodes;
    return hn::PromoteTo(kI32, hn::LoadU(kCodes, as<std::int8_t>(codes) + i));
  } else {
    // Every lane gets the same eight codes, and shifts its own to the top.
    alignas(32) static constexpr std::int32_t kToTop[] = {24, 28, 16, 20, 8, 12, 0, 4};
    const I32 eight = hn::Set(kI32, load<std::int32_t>(codes + i / 8 * 4));
    return hn::ShiftRight<28>(eight << hn::Load(kI32, kToTop + i % 8));
  }
}

template <int kBits>
void encode(std::span<const float> values, std::size_t block, std::byte* out) {
  const float* x = values.data();
  const float* const end = x + values.size() / block * block;
  integer::Grid next = x < end ? integer::grid_for<kBits>(peak_of(x, block)) : integer::Grid{};
  for (; x < end; x += block, out += block_bytes<kBits>(block)) {
    // One block ahead, so that the divisions finish while this block is being packed.
    const integer::Grid grid = next;
    if (x + block < end) next = integer::grid_for<kBits>(peak_of(x + block, block));
    store(out, grid.step);
    std::byte* codes = out + sizeof(float);
    if (grid.gain == 0) {
      std::memset(codes, 0, block * kBits / 8);
      continue;
    }
    const F32 gain = hn::Set(kF32, grid.gain);
    for (std::size_t i = 0; i < block; i += 2 * kLanes) {
      prefetch_ahead(x + i);
      store_codes<kBits>(load_rounded(x + i, gain), codes + i * kBits / 8);
    }
  }
  integer::encode<kBits>(values.last(values.size() % block), block, out);
}

template <int kBits>
struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* in, std::size_t block) {
    float* y = out.data();
    for (const float* end = y + out.size() / block * block; y < end; y += block) {
      const F32 step = hn::Set(kF32, load<float>(in));
      in += sizeof(float);
      for (std::size_t run = 0; run < block; run += kMinIntBlock, in += kMinIntBlock * kBits / 8) {
        prefetch_ahead(in);
        for (std::size_t i = 0; i < kMinIntBlock; i += kLanes) {
          put<kWrite>(hn::ConvertTo(kF32, load_codes<kBits>(in, i)) * step, y + run + i);
        }
      }
    }
    integer::decode<kBits>(in, block, out.last(out.size() % block), kWrite);
  }
};

template <int kBits>
void decode(const std::byte* in, std::size_t block, std::span<float> out, Write write) {
  decode_with<Decoder<kBits>>(write, out, in, block);
}

const integer::Kernels* kernels(int bits) {
  static constexpr integer::Kernels kInt4{encode<4>, decode<4>};
  static constexpr integer::Kernels kInt8{encode<8>, decode<8>};
  return bits == 4 ? &kInt4 : &kInt8;
}

#else
const integer::Kernels* kernels(int /*bits*/) { return nullptr; }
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
  explicit IntFormat(std::size_t block) : block_(block) {}

  std::string name() const override {
    return cat("int", kBits, block_ == kDefaultIntBlock ? "" : cat(":block=", block_));
  }
  std::size_t block_length() const override { return block_; }
  std::size_t encoded_size(std::size_t count) const override {
    return sizeof(float) * ceil_div(count, block_) + ceil_div(count * kBits, 8);
  }
  void encode(std::span<const float> values, Noise /*noise*/, std::byte* out) const override {
    best().encode(values, block_, out);
  }
  void decode(const std::byte* in, Noise /*noise*/, std::span<float> out,
              Write write) const override {
    best().decode(in, block_, out, write);
  }

 private:
  static const integer::Kernels& best() {
    static constexpr integer::Kernels kReference{integer::encode<kBits>, integer::decode<kBits>};
    return choose(HWY_DYNAMIC_DISPATCH(kernels)(kBits), kReference);
  }

  std::size_t block_;
};

}  // namespace

std::shared_ptr<const Format> make_int(int bits, std::size_t block) {
  if (bits == 4) return std::make_shared<IntFormat<4>>(block);
  return std::make_shared<IntFormat<8>>(block);
}

}  // namespace thinwire
#endif  // HWY_ONCE
