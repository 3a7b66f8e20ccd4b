// topk: the layout. A block is a string of bits, lowest first, padded to 32:
//
//     the high parts of the k positions   the j-th sets bit number (high part + j)
//     their low parts                     together an Elias-Fano list, log2(n / k) + 2 bits each
//     for 8 bits or fewer, two floats     the smallest magnitude, and the step to the next
//     the k values                        fp32, bf16, or a sign (lowest) and a count of steps

#include "codec/formats/topk.h"

#include <cmath>

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/formats/half.h"
#include "codec/options.h"

namespace thinwire {
namespace {

class BitWriter {
 public:
  explicit BitWriter(std::byte* out) : out_(out) {}

  /// At most 32 bits.
  void put(std::uint32_t field, std::size_t bits) {
    pending_ |= std::uint64_t{field} << used_;
    used_ += bits;
    for (; used_ >= 32; used_ -= 32, pending_ >>= 32, out_ += 4)
      store<std::uint32_t>(out_, pending_);
  }
  /// Any number of zeros.
  void skip(std::size_t bits) { put(0, bits); }
  void finish() { skip(31); }

 private:
  std::byte* out_;
  std::uint64_t pending_ = 0;
  std::size_t used_ = 0;
};

// At most 32 bits, from bit `at` on. It reads no word beyond them.
std::uint32_t field_at(const std::byte* in, std::size_t at, std::size_t bits) {
  if (bits == 0) return 0;
  const std::uint64_t words = load<std::uint32_t>(in + at / 32 * 4) |
                              std::uint64_t{load<std::uint32_t>(in + (at + bits - 1) / 32 * 4)}
                                  << 32;
  return (words >> (at % 32)) & ((std::uint64_t{1} << bits) - 1);
}

struct Ladder {
  float base = 0;
  float step = 0;
};

// Puts each magnitude on one of `rungs` evenly spaced rungs, and then moves the ladder to where it
// fits them best. With two rungs, those are the means of the smaller and of the larger ones.
Ladder fit_ladder(std::span<const float> values, int rungs, std::uint8_t* rung_of) {
  double least = std::abs(values[0]);
  double most = least;
  for (const float x : values) {
    least = std::min<double>(least, std::abs(x));
    most = std::max<double>(most, std::abs(x));
  }
  const double gain = most > least ? (rungs - 1) / (most - least) : 0;
  double sum = 0;
  double rung_sum = 0;
  double rung_squares = 0;
  double products = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double above = std::abs(values[i]) - least;
    const double rung = rung_of[i] = round_to_int(static_cast<float>(above * gain));
    sum += above;
    rung_sum += rung;
    rung_squares += rung * rung;
    products += rung * above;
  }
  if (gain == 0) return {static_cast<float>(least)};
  if (least == 0)
    return {0, static_cast<float>(products / rung_squares)};  // Zeros must stay zeros.
  const auto count = static_cast<double>(values.size());
  const double step =
      (count * products - rung_sum * sum) / (count * rung_squares - rung_sum * rung_sum);
  return {static_cast<float>(least + (sum - step * rung_sum) / count), static_cast<float>(step)};
}

struct Scheme {
  float fraction = 0.01F;
  std::size_t block = topk::kLongestBlock;
  std::size_t bits = 32;
};

// Where the fields of a block of `count` values begin, in bits.
struct Layout {
  Layout(const Scheme& scheme, std::size_t count)
      : k(std::max(round_to_int(scheme.fraction * static_cast<float>(count)), 1)),
        low_bits(std::bit_width(count / k) - 1),
        lows(k + ((count - 1) >> low_bits)),
        ladder(lows + k * low_bits),
        values(ladder + (scheme.bits <= 8 ? 8 * sizeof(Ladder) : 0)),
        end(values + k * scheme.bits) {}

  std::size_t k;
  std::size_t low_bits;
  std::size_t lows;
  std::size_t ladder;
  std::size_t values;
  std::size_t end;
};

class TopKFormat final : public BlockFormat {
 public:
  explicit TopKFormat(const Scheme& scheme) : BlockFormat(scheme.block), scheme_(scheme) {}

  std::string name() const override {
    return Term("topk")
        .with("fraction", scheme_.fraction, scheme_.fraction != Scheme().fraction)
        .with("block", scheme_.block, scheme_.block != Scheme().block)
        .with("bits", scheme_.bits, scheme_.bits != Scheme().bits)
        .text();
  }
  double nominal_bits() const override {
    return static_cast<double>(8 * block_size(scheme_.block)) / static_cast<double>(scheme_.block);
  }

 private:
  std::size_t block_size(std::size_t count) const override {
    return round_up(Layout(scheme_, count).end, 32) / 8;
  }

  void encode_block(std::span<const float> values, std::byte* out) const override {
    const Layout layout(scheme_, values.size());
    std::uint16_t chosen[topk::kLongestBlock];
    topk::best().select(values, layout.k, chosen);

    BitWriter writer(out);
    std::size_t high = 0;
    for (std::size_t j = 0; j < layout.k; ++j) {
      writer.skip((chosen[j] >> layout.low_bits) - high);
      writer.put(1, 1);
      high = chosen[j] >> layout.low_bits;
    }
    writer.skip(layout.lows - layout.k - high);
    float kept[topk::kLongestBlock];
    for (std::size_t j = 0; j < layout.k; ++j) {
      writer.put(chosen[j] & ((1U << layout.low_bits) - 1), layout.low_bits);
      kept[j] = values[chosen[j]];
    }
    put_values({kept, layout.k}, writer);
    writer.finish();
  }

  void put_values(std::span<float> kept, BitWriter& writer) const {
    // A value that is not finite is always among the largest.
    const bool finite = std::all_of(kept.begin(), kept.end(), is_finite);
    if (!finite) std::fill(kept.begin(), kept.end(), scheme_.bits > 8 ? kNaN : 0);
    if (scheme_.bits > 8) {
      for (const float x : kept) {
        writer.put(scheme_.bits == 16 ? half::to_bfloat16(x) : std::bit_cast<std::uint32_t>(x),
                   scheme_.bits);
      }
      return;
    }
    std::uint8_t rung_of[topk::kLongestBlock];
    const Ladder ladder = fit_ladder(kept, 1 << (scheme_.bits - 1), rung_of);
    writer.put(std::bit_cast<std::uint32_t>(finite ? ladder.base : kNaN), 32);
    writer.put(std::bit_cast<std::uint32_t>(ladder.step), 32);
    for (std::size_t j = 0; j < kept.size(); ++j) {
      writer.put(rung_of[j] << 1 | (kept[j] < 0), scheme_.bits);
    }
  }

  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    const Layout layout(scheme_, out.size());
    const auto float_at = [in](std::size_t at) {
      return std::bit_cast<float>(field_at(in, at, 32));
    };
    const Ladder ladder =
        scheme_.bits > 8 ? Ladder() : Ladder{float_at(layout.ladder), float_at(layout.ladder + 32)};
    const auto value = [&](std::size_t j) {
      const std::uint32_t field = field_at(in, layout.values + j * scheme_.bits, scheme_.bits);
      if (scheme_.bits > 8) return std::bit_cast<float>(field << (32 - scheme_.bits));
      const float size = ladder.base + ladder.step * static_cast<float>(field >> 1);
      return (field & 1) != 0 ? -size : size;
    };

    if (std::isnan(value(0))) return std::fill(out.begin(), out.end(), kNaN);
    if (write != Write::kAdd) std::fill(out.begin(), out.end(), 0);
    std::size_t j = 0;
    for (std::size_t at = 0; at < layout.lows; at += 32) {
      std::uint32_t ones = load<std::uint32_t>(in + at / 8);
      for (; ones != 0 && j < layout.k; ones &= ones - 1, ++j) {
        const std::size_t position =
            (at + std::countr_zero(ones) - j) << layout.low_bits |
            field_at(in, layout.lows + j * layout.low_bits, layout.low_bits);
        if (position < out.size()) put(write, value(j), out[position]);
      }
    }
  }

  Scheme scheme_;
};

}  // namespace

FormatPtr make_topk(const Options& options) {
  const auto is_share = [](float fraction) { return fraction > 0 && fraction <= 1; };
  const Scheme usual;
  return std::make_shared<TopKFormat>(Scheme{
      options.number("fraction", "above 0 and at most 1", is_share).value_or(usual.fraction),
      options.power_of_two("block", 64, topk::kLongestBlock).value_or(usual.block),
      options.power_of_two("bits", 2, 32).value_or(usual.bits),
  });
}

}  // namespace thinwire
