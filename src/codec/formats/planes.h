#pragma once

// Bit planes, which the lossless codec uses: layout and scalar reference. Each byte (a symbol) is
// replaced by a short code. Plane b holds bit b of every code, eight codes to a byte, with the
// first code in the lowest bit.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace thinwire::planes {

/// The number of symbols must be a multiple of this.
inline constexpr std::size_t kUnit = 32;

/// Code c stands for `symbols[c]`. The last code also stands for every symbol that is not listed.
struct Alphabet {
  int bits;  ///< Bits in a code, at most 4.
  std::array<std::uint8_t, 16> symbols;

  constexpr int last() const { return (1 << bits) - 1; }
};

inline void encode(std::span<const std::uint8_t> symbols, const Alphabet& alphabet,
                   std::byte* out) {
  const std::size_t plane_bytes = symbols.size() / 8;
  std::fill_n(out, alphabet.bits * plane_bytes, std::byte{0});
  const std::uint8_t* const table = alphabet.symbols.data();
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    const auto code = std::find(table, table + alphabet.last(), symbols[i]) - table;
    for (int bit = 0; bit < alphabet.bits; ++bit) {
      out[bit * plane_bytes + i / 8] |= static_cast<std::byte>(((code >> bit) & 1) << (i % 8));
    }
  }
}

inline void decode(const std::byte* in, const Alphabet& alphabet, std::span<std::uint8_t> symbols) {
  const std::size_t plane_bytes = symbols.size() / 8;
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    int code = 0;
    for (int bit = 0; bit < alphabet.bits; ++bit) {
      code |= (static_cast<int>(in[bit * plane_bytes + i / 8] >> (i % 8)) & 1) << bit;
    }
    symbols[i] = alphabet.symbols[code];
  }
}

struct Kernels {
  decltype(&planes::encode) encode;
  decltype(&planes::decode) decode;
};
/// The kernels for the instruction set in use.
const Kernels& best();

}  // namespace thinwire::planes
