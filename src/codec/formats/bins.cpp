#include "codec/formats/bins.h"

#include <cmath>

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/options.h"
#include "codec/simd.h"
#include "codec/tile_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/formats/bins.cpp"
#include <hwy/foreach_target.h>

#include "codec/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace thinwire::HWY_NAMESPACE {
namespace {

#if THINWIRE_HAS_VECTORS

void by_width(std::span<const float> values, float mean, float gain, std::byte* codes) {
  const auto place = [&](const float* x) HWY_ATTR {
    const F32 unbounded = (hn::LoadU(kF32, x) - hn::Set(kF32, mean)) * hn::Set(kF32, gain);
    return to_nearest(hn::Clamp(unbounded, hn::Set(kF32, -128), hn::Set(kF32, 127)));
  };
  const std::size_t whole = values.size() / (2 * kLanes) * (2 * kLanes);
  for (std::size_t i = 0; i < whole; i += 2 * kLanes) {
    prefetch_ahead(&values[i]);
    const I16 places = narrow(place(&values[i]), place(&values[i + kLanes]));
    store_bytes(places + hn::Set(kI16, 128), codes + i);
  }
  bins::by_width(values.subspan(whole), mean, gain, codes + whole);
}

// Several binary searches at once, as each step of one waits for the one before.
void by_borders(std::span<const float> values, const bins::Borders& borders, std::byte* codes) {
  constexpr std::size_t kSearches = 8;
  const std::size_t whole = values.size() / (kSearches * kLanes) * (kSearches * kLanes);
  for (std::size_t i = 0; i < whole; i += kSearches * kLanes) {
    I32 below[kSearches];
    for (I32& count : below) count = hn::Zero(kI32);
    for (int stride = bins::kBins / 2; stride > 0; stride /= 2) {
      for (std::size_t s = 0; s < kSearches; ++s) {
        const F32 border = hn::GatherIndex(kF32, &borders[stride - 1], below[s]);
        const auto beyond = border < hn::LoadU(kF32, &values[i + s * kLanes]);
        below[s] += hn::IfThenElseZero(hn::RebindMask(kI32, beyond), hn::Set(kI32, stride));
      }
    }
    for (std::size_t s = 0; s < kSearches; s += 2) {
      store_bytes(narrow(below[s], below[s + 1]), codes + i + s * kLanes);
    }
  }
  bins::by_borders(values.subspan(whole), borders, codes + whole);
}

struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* codes, const bins::Codebook* codebook,
                  float scale) {
    constexpr hn::Rebind<std::uint8_t, decltype(kI32)> kCodes;
    const std::size_t whole = out.size() / kLanes * kLanes;
    for (std::size_t i = 0; i < whole; i += kLanes) {
      prefetch_ahead(codes + i);
      const I32 index = hn::PromoteTo(kI32, hn::LoadU(kCodes, as<std::uint8_t>(codes) + i));
      put<kWrite>(hn::GatherIndex(kF32, codebook->data(), index) * hn::Set(kF32, scale), &out[i]);
    }
    bins::look_up(codes + whole, *codebook, scale, out.subspan(whole), kWrite);
  }
};

void look_up(const std::byte* codes, const bins::Codebook& codebook, float scale,
             std::span<float> out, Write write) {
  decode_with<Decoder>(write, out, codes, &codebook, scale);
}

const bins::Kernels* kernels() {
  static constexpr bins::Kernels kKernels{by_width, by_borders, look_up};
  return &kKernels;
}

#else
const bins::Kernels* kernels() { return nullptr; }
#endif

}  // namespace
}  // namespace thinwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire {
namespace {

using bins::Codebook;
using bins::kBins;

HWY_EXPORT(kernels);

// Has `assign(piece, codes)` bin the values, a cached piece at a time, and averages each bin.
template <class Assign>
Codebook fill_bins(std::span<const float> values, std::byte* codes, Assign assign) {
  constexpr std::size_t kPiece = 2048;
  // Neighbours add to different tables, so that a run of equal codes is not one chain of additions.
  constexpr std::size_t kTables = 4;
  using Total = double __attribute__((vector_size(16)));  // The sum and the count, added at once.
  Total totals[kTables][kBins] = {};
  for (std::size_t first = 0; first < values.size(); first += kPiece) {
    const std::size_t end = std::min(first + kPiece, values.size());
    assign(values.subspan(first, end - first), codes + first);
    const auto add = [&](std::size_t table, std::size_t i) {
      totals[table][static_cast<std::size_t>(codes[i])] += Total{values[i], 1};
    };
    std::size_t i = first;
    for (; i + kTables <= end; i += kTables) {
      for (std::size_t table = 0; table < kTables; ++table) add(table, i + table);
    }
    for (; i < end; ++i) add(0, i);
  }
  Codebook codebook;
  for (std::size_t bin = 0; bin < kBins; ++bin) {
    Total total = {};
    for (const auto& table : totals) total += table[bin];
    codebook[bin] = total[1] == 0 ? 0 : static_cast<float>(total[0] / total[1]);
  }
  return codebook;
}

Codebook not_finite(std::size_t count, std::byte* codes) {
  std::memset(codes, 0, count);
  Codebook codebook;
  codebook.fill(kNaN);
  return codebook;
}

class BinFormat final : public BlockFormat {
 public:
  using Encode = decltype(&bins::encode_uniform);

  BinFormat(const char* name, Encode encode, std::size_t block, bool pinned)
      : BlockFormat(block), name_(name), encode_(encode), pinned_(pinned) {}

  static FormatPtr make(const char* name, Encode encode, const Options& options) {
    // By default, short enough to share out and to overlap with the wire. The codebook adds 1.6%.
    const auto block = options.power_of_two("block", 4096, kLongestBlock);
    return std::make_shared<BinFormat>(name, encode, block.value_or(1 << 16), block.has_value());
  }

  std::string name() const override {
    return Term(name_).with("block", block_length(), pinned_).text();
  }
  double nominal_bits() const override { return 8; }
  FormatPtr for_whole(const Shape& /*shape*/) const override {
    if (pinned_) return nullptr;
    return std::make_shared<BinFormat>(name_, encode_, kLongestBlock, /*pinned=*/false);
  }

 private:
  std::size_t block_size(std::size_t count) const override { return sizeof(Codebook) + count; }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    store(out, encode_(values, out + sizeof(Codebook)));
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    bins::best().look_up(in + sizeof(Codebook), load<Codebook>(in), 1, out, write);
  }

  const char* name_;
  Encode encode_;
  bool pinned_;
};

}  // namespace

const bins::Kernels& bins::best() {
  static constexpr Kernels kReference{by_width, by_borders, look_up};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

Codebook bins::encode_uniform(std::span<const float> values, std::byte* codes) {
  const tile_math::Spread spread = tile_math::spread_of(values);
  if (!std::isfinite(spread.squares)) return not_finite(values.size(), codes);
  // The bins span six sample deviations. Constant values all fall in the middle one.
  const double width = 6 * std::sqrt(spread.squares / static_cast<double>(values.size() - 1));
  const auto gain = static_cast<float>(spread.squares == 0 ? 0 : std::min(kBins / width, 0x1p127));
  return fill_bins(values, codes, [&](std::span<const float> piece, std::byte* out) {
    best().by_width(piece, static_cast<float>(spread.mean), gain, out);
  });
}

Codebook bins::encode_quantile(std::span<const float> values, std::byte* codes) {
  if (!tile_math::all_finite(values)) return not_finite(values.size(), codes);
  const Borders borders = quantile_borders(values);
  return fill_bins(values, codes, [&](std::span<const float> piece, std::byte* out) {
    best().by_borders(piece, borders, out);
  });
}

FormatPtr make_uniform8(const Options& options) {
  return BinFormat::make("uniform8", bins::encode_uniform, options);
}

FormatPtr make_quantile8(const Options& options) {
  return BinFormat::make("quantile8", bins::encode_quantile, options);
}

}  // namespace thinwire
#endif  // HWY_ONCE
