// The SIMD kernels for bit planes. planes.h has the layout.

#include "codec/formats/planes.h"

#include "codec/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/planes.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

constexpr std::size_t kVectorBytes = hn::MaxLanes(kU8);

template <int kBits>
void encode_planes(std::span<const std::uint8_t> symbols, planes::Alphabet alphabet,
                   std::byte* out) {
  constexpr int kLast = (1 << kBits) - 1;
  for (std::size_t i = 0; i < symbols.size(); i += kVectorBytes) {
    const auto x = hn::LoadU(kU8, &symbols[i]);
    auto codes = hn::Set(kU8, kLast);
    for (int code = kLast - 1; code >= 0; --code) {
      codes = hn::IfThenElse(x == hn::Set(kU8, alphabet.symbols[code]), hn::Set(kU8, code), codes);
    }
    for (int bit = 0; bit < kBits; ++bit) {
      const std::uint32_t plane_bits = bits_of(kU8, hn::TestBit(codes, hn::Set(kU8, 1 << bit)));
      std::memcpy(out + (bit * symbols.size() + i) / 8, &plane_bits, kVectorBytes / 8);
    }
  }
}

void encode(std::span<const std::uint8_t> symbols, const planes::Alphabet& alphabet,
            std::byte* out) {
  static constexpr std::array kByBits{encode_planes<1>, encode_planes<2>, encode_planes<3>,
                                      encode_planes<4>};
  kByBits[alphabet.bits - 1](symbols, alphabet, out);
}

void decode(const std::byte* in, const planes::Alphabet& alphabet,
            std::span<std::uint8_t> symbols) {
  const auto table = hn::LoadDup128(kU8, alphabet.symbols.data());
  for (std::size_t i = 0; i < symbols.size(); i += kVectorBytes) {
    auto codes = hn::Zero(kU8);
    for (int bit = alphabet.bits - 1; bit >= 0; --bit) {
      std::uint8_t plane_bits[8] = {};
      std::memcpy(plane_bits, in + (bit * symbols.size() + i) / 8, kVectorBytes / 8);
      codes = codes + codes - hn::VecFromMask(kU8, hn::LoadMaskBits(kU8, plane_bits));
    }
    hn::StoreU(hn::TableLookupBytes(table, codes), kU8, &symbols[i]);
  }
}

constexpr planes::Kernels kKernels{encode, decode};
const planes::Kernels* kernels() { return &kKernels; }

#else
const planes::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {

HWY_EXPORT(kernels);

const planes::Kernels& planes::best() {
  static constexpr Kernels kReference{encode, decode};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

}  // namespace thinwire
#endif  // HWY_ONCE
