// The SIMD kernels and the `Format` of uniform8 and quantile8. bins.h has the layout.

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

void bin_by_width(std::span<const float> values, float mean, float gain, std::byte* codes) {
  const auto bins_of = [&](const float* x) HWY_ATTR {
    const F32 unbounded = (hn::LoadU(kF32, x) - hn::Set(kF32, mean)) * hn::Set(kF32, gain);
    return to_nearest(hn::Clamp(unbounded, hn::Set(kF32, -128), hn::Set(kF32, 127)));
  };
  const std::size_t simd_end = values.size() / (2 * kLanes) * (2 * kLanes);
  for (std::size_t i = 0; i < simd_end; i += 2 * kLanes) {
    prefetch_ahead(&values[i]);
    const I16 signed_bins = narrow(bins_of(&values[i]), bins_of(&values[i + kLanes]));
    store_bytes(signed_bins + hn::Set(kI16, 128), codes + i);
  }
  bins::bin_by_width(values.subspan(simd_end), mean, gain, codes + simd_end);
}

// Uses separate loads, which on many processors are faster than the gather instruction.
template <class Index>
HWY_INLINE F32 gather(const float* table, const Index* indices) {
  alignas(32) float found[kLanes];
  for (std::size_t lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane]];
  return hn::Load(kF32, found);
}

// Looks up each value's grid cell, so that the binary search covers only the borders in that cell.
// Each step of the search runs over `kRun` values at a time.
void bin_by_borders(std::span<const float> values, const bins::Borders& borders, std::byte* codes) {
  constexpr std::size_t kRun = 256;
  const std::size_t simd_end = values.size() / kRun * kRun;
  for (std::size_t first = 0; first < simd_end; first += kRun) {
    const float* const x = &values[first];
    alignas(32) std::int32_t below[kRun];
    for (std::size_t i = 0; i < kRun; ++i) below[i] = static_cast<int>(borders.grid.cell_of(x[i]));
    for (std::int32_t& cell : below) cell = borders.ends_before[cell];
    for (unsigned stride = std::bit_floor(borders.max_per_cell); stride > 0; stride /= 2) {
      for (std::size_t i = 0; i < kRun; i += kLanes) {
        prefetch_ahead(x + i);
        const auto is_above = gather(&borders.ends[stride - 1], below + i) < hn::LoadU(kF32, x + i);
        const I32 advance =
            hn::IfThenElseZero(hn::RebindMask(kI32, is_above), hn::Set(kI32, stride));
        hn::Store(hn::Load(kI32, below + i) + advance, kI32, below + i);
      }
    }
    for (std::size_t i = 0; i < kRun; ++i) codes[first + i] = static_cast<std::byte>(below[i]);
  }
  bins::bin_by_borders(values.subspan(simd_end), borders, codes + simd_end);
}

struct Decoder {
  template <Write kWrite>
  static void run(std::span<float> out, const std::byte* codes, const bins::Codebook* codebook,
                  float scale) {
    const std::size_t simd_end = out.size() / kLanes * kLanes;
    for (std::size_t i = 0; i < simd_end; i += kLanes) {
      prefetch_ahead(codes + i);
      put<kWrite>(gather(codebook->data(), as<std::uint8_t>(codes) + i) * hn::Set(kF32, scale),
                  &out[i]);
    }
    bins::look_up(codes + simd_end, *codebook, scale, out.subspan(simd_end), kWrite);
  }
};

void look_up(const std::byte* codes, const bins::Codebook& codebook, float scale,
             std::span<float> out, Write write) {
  decode_with<Decoder>(write, out, codes, &codebook, scale);
}

constexpr bins::Kernels kKernels{bin_by_width, bin_by_borders, look_up};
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

// Calls `assign(chunk, codes)` to bin the values, in chunks that fit the cache. Returns the mean of
// each bin.
template <class Assign>
Codebook fill_bins(std::span<const float> values, std::byte* codes, Assign assign) {
  constexpr std::size_t kChunk = 2048;
  // Consecutive values add to different tables, so that a run of equal codes does not form one
  // chain of dependent additions.
  constexpr std::size_t kTables = 4;
  using Total = double __attribute__((vector_size(16)));  // The sum and the count, added at once.
  Total totals[kTables][kBins] = {};
  for (std::size_t first = 0; first < values.size(); first += kChunk) {
    const std::size_t end = std::min(first + kChunk, values.size());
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

// A block with a non-finite value decodes to all NaN.
Codebook encode_non_finite(std::size_t count, std::byte* codes) {
  std::memset(codes, 0, count);
  Codebook codebook;
  codebook.fill(kNaN);
  return codebook;
}

// What differs between uniform8 and quantile8.
struct Method {
  const char* name;
  decltype(&bins::encode_uniform) encode;
  std::size_t whole_tensor_block;  // The block length for a tensor that is encoded in one piece.
};

// A block of this length is still in the cache for the encoder's second pass.
constexpr Method kUniform{"uniform8", bins::encode_uniform, kMaxBlockLength};
// This block is long because the outermost bins cause most of the error, and they get narrower as
// `quantile_borders` sees more chunks of values.
constexpr Method kQuantile{"quantile8", bins::encode_quantile, 16 * kMaxBlockLength};

class BinFormat final : public BlockFormat {
 public:
  BinFormat(const Method& method, std::size_t block, bool explicit_block)
      : BlockFormat(block), method_(method), explicit_block_(explicit_block) {}

  static FormatPtr make(const Method& method, const Options& options) {
    // The default block is short enough to be spread over threads and ranks, and for encoding to
    // overlap with sending. Its codebook adds 1.6%.
    const auto block = options.power_of_two("block", 4096, kMaxBlockLength);
    return std::make_shared<BinFormat>(method, block.value_or(1 << 16), block.has_value());
  }

  std::string name() const override {
    return Term(method_.name).with("block", block_length(), explicit_block_).text();
  }
  double nominal_bits() const override { return 8; }
  FormatPtr for_whole(const Shape& /*shape*/) const override {
    if (explicit_block_) return nullptr;
    return std::make_shared<BinFormat>(method_, method_.whole_tensor_block,
                                       /*explicit_block=*/false);
  }

 private:
  std::size_t block_bytes(std::size_t count) const override { return sizeof(Codebook) + count; }
  void encode_block(std::span<const float> values, std::byte* out) const override {
    store(out, method_.encode(values, out + sizeof(Codebook)));
  }
  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    bins::best().look_up(in + sizeof(Codebook), load<Codebook>(in), 1, out, write);
  }

  Method method_;
  bool explicit_block_;  // Whether the user chose the block length.
};

}  // namespace

const bins::Kernels& bins::best() {
  static constexpr Kernels kReference{bin_by_width, bin_by_borders, look_up};
  return choose(HWY_DYNAMIC_DISPATCH(kernels)(), kReference);
}

Codebook bins::encode_uniform(std::span<const float> values, std::byte* codes) {
  const tile_math::Spread spread = tile_math::spread_of(values);
  if (!std::isfinite(spread.squares)) return encode_non_finite(values.size(), codes);
  // The bins span six sample standard deviations. Constant values all fall in the middle bin.
  const double width = 6 * std::sqrt(spread.squares / static_cast<double>(values.size() - 1));
  const auto gain = static_cast<float>(spread.squares == 0 ? 0 : std::min(kBins / width, 0x1p127));
  return fill_bins(values, codes, [&](std::span<const float> chunk, std::byte* out) {
    best().bin_by_width(chunk, static_cast<float>(spread.mean), gain, out);
  });
}

Codebook bins::encode_quantile(std::span<const float> values, std::byte* codes) {
  if (!tile_math::all_finite(values)) return encode_non_finite(values.size(), codes);
  const Borders borders = quantile_borders(values);
  return fill_bins(values, codes, [&](std::span<const float> chunk, std::byte* out) {
    best().bin_by_borders(chunk, borders, out);
  });
}

FormatPtr make_uniform8(const Options& options) { return BinFormat::make(kUniform, options); }

FormatPtr make_quantile8(const Options& options) { return BinFormat::make(kQuantile, options); }

}  // namespace thinwire
#endif  // HWY_ONCE
