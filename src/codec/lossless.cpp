#include "codec/lossless.h"

#include <algorithm>

#include "codec/formats/planes.h"
#include "core/bytes.h"

namespace thinwire::lossless {
namespace {

using planes::Alphabet;

constexpr int kMaxCodeBits = 4;
// The three mantissa bits that follow an fp16 exponent are stored unchanged, as 3-bit codes.
constexpr Alphabet kVerbatim{3, {0, 1, 2, 3, 4, 5, 6, 7}};

// The byte offsets of a block's fields. The block's first byte is the width of a code in bits.
// Width 0 means that the values follow uncompressed.
struct Layout {
  Layout(DType dtype, std::size_t count, int bits)
      : padded(round_up(count, planes::kUnit)),
        codes(std::size_t{1} << bits),  // After the width and the listed exponents.
        middles(codes + bits * padded / 8),
        lows(middles + (dtype == DType::kFloat16 ? kVerbatim.bits * padded / 8 : 0)),
        escapes(lows + count * (item_size(dtype) - 1)) {}

  std::size_t padded;   // The count of values, rounded up for the bit planes.
  std::size_t codes;    // The exponents' codes.
  std::size_t middles;  // fp16 only: the three bits after each exponent.
  std::size_t lows;     // The signs and the remaining mantissa bits.
  std::size_t escapes;  // The exponents that have no code of their own.
};

// Splits each value into fields. `tops` gets the 8 bits below the sign. `lows` gets one byte per
// value, with the sign and the next 7 bits, and after all those bytes the last 16 bits of each
// fp32.
template <class Word>
void split(const std::byte* __restrict values, std::size_t count, std::uint8_t* __restrict tops,
           std::byte* __restrict lows) {
  for (std::size_t i = 0; i < count; ++i) {
    const auto word = load<Word>(values + i * sizeof(Word));
    const std::uint16_t high = word >> (8 * sizeof(Word) - 16);
    tops[i] = high >> 7;
    lows[i] = static_cast<std::byte>((high >> 8 & 0x80) | (high & 0x7f));
    if constexpr (sizeof(Word) == 4) store<std::uint16_t>(lows + count + 2 * i, word);
  }
}

// The inverse of `split`.
template <class Word>
void merge(const std::uint8_t* __restrict tops, const std::byte* __restrict lows, std::size_t count,
           std::byte* __restrict values) {
  for (std::size_t i = 0; i < count; ++i) {
    const auto low = static_cast<std::uint8_t>(lows[i]);
    Word word = static_cast<std::uint16_t>((low & 0x80) << 8 | tops[i] << 7 | (low & 0x7f));
    if constexpr (sizeof(Word) == 4) word = word << 16 | load<std::uint16_t>(lows + count + 2 * i);
    store(values + i * sizeof(Word), word);
  }
}

// Samples the exponents, and picks the most common ones and the code width that gives the smallest
// encoding.
Alphabet choose_alphabet(std::span<const std::uint8_t> exponents) {
  // The stride is odd because row lengths are often even.
  const std::size_t stride = exponents.size() < 1024 ? 1 : 5;
  std::uint32_t counts[256] = {};
  for (std::size_t i = 0; i < exponents.size(); i += stride) ++counts[exponents[i]];
  std::uint32_t ranked[256];
  std::size_t present = 0;
  for (std::uint32_t exponent = 0; exponent < 256; ++exponent) {
    ranked[present] = counts[exponent] << 8 | exponent;
    present += counts[exponent] > 0;
  }
  std::sort(ranked, ranked + present, std::greater());

  const std::size_t sampled = ceil_div(exponents.size(), stride);
  Alphabet alphabet{};
  std::size_t unlisted = sampled;
  std::size_t shortest = SIZE_MAX;
  for (std::size_t bits = 1, listed = 0; bits <= kMaxCodeBits; ++bits) {
    for (; listed < std::min<std::size_t>((1 << bits) - 1, present); ++listed) {
      alphabet.symbols[listed] = ranked[listed];
      unlisted -= ranked[listed] >> 8;
    }
    if (const std::size_t length = bits * sampled + 8 * unlisted; length < shortest) {
      shortest = length;
      alphabet.bits = static_cast<int>(bits);
    }
  }
  return alphabet;
}

// Calls `visit` with the index of each value that has the escape code. That code is all ones, and
// means that the exponent is stored in full at the end of the block.
template <class Visit>
void for_each_escape(const std::byte* codes, int bits, std::size_t padded, Visit visit) {
  for (std::size_t first = 0; first < padded; first += 32) {
    std::uint32_t escape_mask = ~0U;
    for (int bit = 0; bit < bits; ++bit)
      escape_mask &= load<std::uint32_t>(codes + (bit * padded + first) / 8);
    for (; escape_mask != 0; escape_mask &= escape_mask - 1)
      visit(first + std::countr_zero(escape_mask));
  }
}

// Encodes one block and returns its size, which is at most one byte more than the values' own.
std::size_t encode_block(DType dtype, const std::byte* values, std::size_t count, std::byte* out) {
  std::uint8_t exponents[kBlock];
  std::uint8_t middles[kBlock];
  std::byte lows[3 * kBlock];
  (dtype == DType::kFloat32 ? split<std::uint32_t> : split<std::uint16_t>)(values, count, exponents,
                                                                           lows);
  if (dtype == DType::kFloat16) {
    for (std::size_t i = 0; i < count; ++i) {
      middles[i] = exponents[i] & 7;
      exponents[i] >>= 3;
    }
  }
  const Alphabet alphabet = choose_alphabet({exponents, count});
  const Layout layout(dtype, count, alphabet.bits);
  std::fill(exponents + count, exponents + layout.padded, alphabet.symbols[0]);
  std::fill(middles + count, middles + layout.padded, 0);

  std::byte codes[kMaxCodeBits * kBlock / 8];
  planes::best().encode({exponents, layout.padded}, alphabet, codes);
  std::uint8_t escapes[kBlock];
  std::size_t escaped = 0;
  for_each_escape(codes, alphabet.bits, layout.padded,
                  [&](std::size_t i) { escapes[escaped++] = exponents[i]; });

  if (const std::size_t raw_size = count * item_size(dtype); layout.escapes + escaped > raw_size) {
    out[0] = std::byte{0};
    std::memcpy(out + 1, values, raw_size);
    return 1 + raw_size;
  }
  out[0] = static_cast<std::byte>(alphabet.bits);
  std::memcpy(out + 1, alphabet.symbols.data(), alphabet.last());
  std::memcpy(out + layout.codes, codes, layout.middles - layout.codes);
  if (dtype == DType::kFloat16) {
    planes::best().encode({middles, layout.padded}, kVerbatim, out + layout.middles);
  }
  std::memcpy(out + layout.lows, lows, layout.escapes - layout.lows);
  std::memcpy(out + layout.escapes, escapes, escaped);
  return layout.escapes + escaped;
}

bool is_readable(DType dtype, std::span<const std::byte> block, std::size_t count) {
  const int bits = static_cast<int>(block[0]);
  if (bits == 0) return block.size() == 1 + count * item_size(dtype);
  return bits <= kMaxCodeBits && block.size() >= Layout(dtype, count, bits).escapes;
}

void decode_block(DType dtype, std::span<const std::byte> block, std::size_t count,
                  std::byte* values) {
  Alphabet alphabet{static_cast<int>(block[0]), {}};
  if (alphabet.bits == 0) return void(std::memcpy(values, &block[1], block.size() - 1));
  const Layout layout(dtype, count, alphabet.bits);
  std::memcpy(alphabet.symbols.data(), &block[1], alphabet.last());

  std::uint8_t tops[kBlock];
  planes::best().decode(&block[layout.codes], alphabet, {tops, layout.padded});
  std::size_t next = layout.escapes;
  for_each_escape(&block[layout.codes], alphabet.bits, layout.padded, [&](std::size_t i) {
    if (next < block.size()) tops[i] = static_cast<std::uint8_t>(block[next++]);
  });
  if (dtype == DType::kFloat16) {
    std::uint8_t middles[kBlock];
    planes::best().decode(&block[layout.middles], kVerbatim, {middles, layout.padded});
    for (std::size_t i = 0; i < count; ++i) tops[i] = tops[i] << 3 | middles[i];
  }
  (dtype == DType::kFloat32 ? merge<std::uint32_t>
                            : merge<std::uint16_t>)(tops, &block[layout.lows], count, values);
}

using Offset = std::uint64_t;

// Returns the byte offset at which a block starts, which is also where the previous block ends.
Offset block_start(std::size_t block, std::size_t count, const std::byte* payload) {
  if (block == 0) return ceil_div(count, kBlock) * sizeof(Offset);
  return load<Offset>(payload + (block - 1) * sizeof(Offset));
}

}  // namespace

double typical_ratio(DType dtype) {
  return dtype == DType::kFloat32 ? 0.85 : dtype == DType::kFloat16 ? 0.89 : 0.7;
}

std::size_t Payload::size_bound(DType dtype, std::size_t count) {
  return ceil_div(count, kBlock) * (sizeof(Offset) + 1) + count * item_size(dtype);
}

std::optional<std::size_t> Payload::measure(DType dtype, std::size_t count,
                                            std::span<const std::byte> bytes) {
  Offset start = block_start(0, count, bytes.data());
  if (start > bytes.size()) return std::nullopt;
  for (std::size_t first = 0; first < count; first += kBlock) {
    const Offset end = block_start(first / kBlock + 1, count, bytes.data());
    if (end <= start || end > bytes.size() ||
        !is_readable(dtype, bytes.subspan(start, end - start), std::min(kBlock, count - first))) {
      return std::nullopt;
    }
    start = end;
  }
  return start;
}

void Payload::read(std::size_t first, std::size_t count, std::byte* values) const {
  for (std::size_t done = 0, block = first / kBlock; done < count; done += kBlock, ++block) {
    const std::span<const std::byte> bytes(bytes_ + block_start(block, count_, bytes_),
                                           bytes_ + block_start(block + 1, count_, bytes_));
    decode_block(dtype_, bytes, std::min(kBlock, count - done), values + done * item_size(dtype_));
  }
}

void Payload::write(std::size_t first, std::size_t count, const std::byte* values) const {
  for (std::size_t done = 0, block = first / kBlock; done < count; done += kBlock, ++block) {
    const Offset start = block_start(block, count_, bytes_);
    const std::size_t size = encode_block(dtype_, values + done * item_size(dtype_),
                                          std::min(kBlock, count - done), bytes_ + start);
    store<Offset>(bytes_ + block * sizeof(Offset), start + size);
  }
}

std::span<const std::byte> Payload::bytes() const {
  return {bytes_, block_start(ceil_div(count_, kBlock), count_, bytes_)};
}

}  // namespace thinwire::lossless
