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

// Separate loads, which on many processors are quicker than the gather instruction.
template <class Index>
HWY_INLINE F32 entries(const float* table, const Index* indices) {
  alignas(32) float found[kLanes];
  for (std::size_t lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane]];
  return hn::Load(kF32, found);
}

// The cell settles all but the last steps of each binary search, and those go a run at a time.
void by_borders(std::span<const float> values, const bins::Borders& borders, std::byte* codes) {
  constexpr std::size_t kRun = 256;
  const std::size_t whole = values.size() / kRun * kRun;
  for (std::size_t first = 0; first < whole; first += kRun) {
    const float* const x = &values[first];
    alignas(32) std::int32_t below[kRun];
    for (std::size_t i = 0; i < kRun; ++i) below[i] = static_cast<int>(borders.cells.of(x[i]));
    for (std::int32_t& cell : below) cell = borders.before[cell];
    for (unsigned stride = std::bit_floor(borders.crowd); stride > 0; stride /= 2) {
      for (std::size_t i = 0; i < kRun; i += kLanes) {
        prefetch_ahead(x + i);
        const auto beyond = entries(&borders.ends[stride - 1], below + i) < hn::LoadU(kF32, x + i);
        const I32 gain = hn::IfThenElseZero(hn::RebindMask(kI32, beyond), hn::Set(kI32, stride));
        hn::Store(hn::Load(kI32, below + i) + gain, kI32, below + i);
      }
    }
    for (std::size_t i = 0; i < kRun; ++i) codes[first + i] = static_cast<std::byte>(below[i]);
  }
  bins::by_borders(values.subspan(whole), borders, codes + whole);
}

struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* codes, const bins::Codebook* codebook,
                  float scale) {
    const std::size_t whole = out.size() / kLanes * kLanes;
    for (std::size_t i = 0; i < whole; i += kLanes) {
      prefetch_ahead(codes + i);
      put<kWrite>(entries(codebook->data(), as<std::uint8_t>(codes) + i) * hn::Set(kF32, scale),
                  &out[i]);
    }
    bins::look_up(codes + whole, *codebook, scale, out.subspan(whole), kWrite);
  }
};

void look_up(const std::byte* codes, const bins::Codebook& codebook, float scale,
             std::span<float> out, Write write) {
  decode_with<Decoder>(write, out, codes, &codebook, scale);
}

constexpr bins::Kernels kKernels{by_width, by_borders, look_up};
const bins::Kernels* kernels() { return &kKernels; }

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

struct Method {
  const char* name;
  decltype(&bins::encode_uniform) encode;
  std::size_t whole_block;  // In a tensor that is coded in one piece.
};

// Its second pass finds a block of this length in the cache.
constexpr Method kUniform{"uniform8", bins::encode_uniform, kLongestBlock};
// Its end bins, which make most of the error, get narrower the more runs it pools.
constexpr Method kQuantile{"quantile8", bins::encode_quantile, 16 * kLongestBlock};

class BinFormat final : public BlockFormat {
 public:
  BinFormat(const Method& method, std::size_t block, bool pinned)
      : BlockFormat(block), method_(method), pinned_(pinned) {}

  static FormatPtr make(const Method& method, const Options& options) {
    // By default, short enough to share out and to overlap with the wire. The codebook adds 1.6%.
    const auto block = options.power_of_two("block", 4096, kLongestBlock);
    return std::make_shared<BinFormat>(method, block.value_or(1 << 16), block.has_value());
  }

  std::string name() const override {
    return Term(method_.name).with("block", block_length(), pinned_).text();
  }
  double nominal_bits() const override { return 8; }
  FormatPtr for_whole(const Shape& /*shape*/) const override {
    if (pinned_) return nullptr;
    return std::make_shared<BinFormat>(method_, method_.whole_block, /*pinned=*/false);
  }

 private:
  std::size_t block_size(std::size_t count) const override { return sizeof(Codebook) + count; }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    store(out, method_.encode(values, out + sizeof(Codebook)));
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    bins::best().look_up(in + sizeof(Codebook), load<Codebook>(in), 1, out, write);
  }

  Method method_;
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

FormatPtr make_uniform8(const Options& options) { return BinFormat::make(kUniform, options); }

FormatPtr make_quantile8(const Options& options) { return BinFormat::make(kQuantile, options); }

}  // namespace thinwire
#endif  // HWY_ONCE
