#pragma once

// Bytes as short codes, stored in bit planes: scalar reference. Plane b holds bit b of every code,
// eight codes to a byte, the first lowest.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace thinwire::planes {

/// Every count of symbols is a multiple of this.
inline constexpr std::size_t kUnit = 32;

/// Code c stands for `symbols[c]`. The last code also stands for all that are not listed.
struct Alphabet {
  int bits;  ///< At most 4.
  std::array<std::uint8_t, 16> symbols;

  constexpr int last() const { return (1 << bits) - 1; }
};

inline void encode(std::span<const std::uint8_t> symbols, const Alphabet& alphabet,
                   std::byte* out) {
  const std::size_t plane = symbols.size() / 8;
  std::fill_n(out, alphabet.bits * plane, std::byte{0});
  const std::uint8_t* const listed = alphabet.symbols.data();
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    const auto code = std::find(listed, listed + alphabet.last(), symbols[i]) - listed;
    for (int bit = 0; bit < alphabet.bits; ++bit) {
      out[bit * plane + i / 8] |= static_cast<std::byte>(((code >> bit) & 1) << (i % 8));
    }
  }
}

inline void decode(const std::byte* in, const Alphabet& alphabet, std::span<std::uint8_t> symbols) {
  const std::size_t plane = symbols.size() / 8;
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    int code = 0;
    for (int bit = 0; bit < alphabet.bits; ++bit) {
      code |= (static_cast<int>(in[bit * plane + i / 8] >> (i % 8)) & 1) << bit;
    }
    symbols[i] = alphabet.symbols[code];
  }
}

struct Kernels {
  decltype(&planes::encode) encode;
  decltype(&planes::decode) decode;
};
const Kernels& best();

}  // namespace thinwire::planes
