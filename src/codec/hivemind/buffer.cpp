#include "codec/hivemind/buffer.h"

#include "codec/formats/blockwise.h"
#include "codec/formats/meanstd.h"
#include "codec/hivemind/message.h"
#include "codec/simd.h"
#include "codec/step.h"
#include "core/float_mode.h"

namespace thinwire::hivemind {
namespace {

using bins::Codebook;
using blockwise::kBlock;
using Length = std::uint64_t;

// Byte offsets in a "meanstd16" buffer of N values in R rows. A scalar is one row. The layout is:
//     f16 values[N], f32 means[R], f32 deviations[R]
struct MeanStdLayout {
  explicit MeanStdLayout(const Shape& shape)
      : length(shape.empty() ? 1 : shape.back()),
        count(shape.empty() ? 1 : count_of(Shape(shape.begin(), shape.end() - 1))) {}

  std::size_t values_at(std::size_t row) const { return 2 * length * row; }
  std::size_t mean_at(std::size_t row) const { return values_at(count) + sizeof(float) * row; }
  std::size_t deviation_at(std::size_t row) const { return mean_at(count + row); }
  meanstd::Scale scale(const std::byte* buffer, std::size_t row) const {
    return {load<float>(buffer + mean_at(row)), load<float>(buffer + deviation_at(row))};
  }

  std::size_t length;  // Values in a row.
  std::size_t count;   // Rows.
};

// The layout of the 8-bit codecs, for N values in B blocks and a codebook of K entries. Only
// "blockwise8" has the fields in brackets:
//     [i64 B,] i64 K, [f32 maxima[B],] f32 codebook[K], u8 codes[N]
struct CodebookLayout {
  explicit CodebookLayout(const BufferSpec& spec, std::size_t entries = bins::kBins)
      : blockwise(spec.compression == Compression::kBlockwise),
        blocks(blockwise ? ceil_div(count_of(spec.shape), kBlock) : 0),
        entries(entries),
        maxima((blockwise ? 2 : 1) * sizeof(Length)),
        codebook(maxima + blocks * sizeof(float)),
        codes(codebook + entries * sizeof(float)) {}

  // Reads the layout of a received buffer, whose codebook may have fewer than 256 entries.
  static CodebookLayout of(const BufferSpec& spec, std::span<const std::byte> buffer) {
    const CodebookLayout full(spec);
    if (buffer.size() < full.maxima) reject("its buffer is cut short");
    if (full.blockwise && load<Length>(buffer.data()) != full.blocks) {
      reject(cat("its buffer should have ", full.blocks, " blocks"));
    }
    const auto entries = load<Length>(&buffer[full.maxima - sizeof(Length)]);
    if (entries > bins::kBins) reject("its codebook has more than 256 entries");
    return CodebookLayout(spec, entries);
  }

  bool blockwise;
  std::size_t blocks;
  std::size_t entries;
  // Byte offsets of the three arrays.
  std::size_t maxima;
  std::size_t codebook;
  std::size_t codes;
};

// Whether the buffer is only an array of values, with no scales or codebook.
bool is_plain(const BufferSpec& spec) {
  return spec.compression == Compression::kNone || spec.compression == Compression::kFloat16;
}

Operand plain_operand(const BufferSpec& spec, const std::byte* buffer) {
  static const Codec& fp16 = *new Codec("fp16");
  const DType dtype = spec.widened ? DType::kFloat32 : spec.dtype;
  const bool exact = spec.compression == Compression::kNone;
  return Operand::encoded(exact ? Codec() : fp16, dtype, count_of(spec.shape), buffer, {});
}

void convert(const Operand& from, const Operand& to, std::size_t count, DType precision) {
  run({.count = count, .inputs = {&from, 1}, .decoded = to, .precision = precision});
}

bool is_float_array(const TensorView& tensor) {
  return tensor.dtype() == DType::kFloat32 && tensor.contiguous();
}

void write_meanstd_buffer(const MeanStdLayout& rows, std::span<const float> values,
                          std::byte* buffer) {
  for (std::size_t row = 0; row < rows.count; ++row) {
    const auto row_values = values.subspan(row * rows.length, rows.length);
    const meanstd::Scale scale =
        row_values.empty() ? meanstd::Scale{}
                           : meanstd::encode_row(row_values, buffer + rows.values_at(row));
    store(buffer + rows.mean_at(row), scale.mean);
    store(buffer + rows.deviation_at(row), scale.deviation);
  }
}

void write_codebook_buffer(const BufferSpec& spec, std::span<const float> values,
                           std::byte* buffer) {
  const CodebookLayout layout(spec);
  std::byte* const codes = buffer + layout.codes;
  Codebook codebook{};
  if (layout.blockwise) {
    store<Length>(buffer, layout.blocks);
    codebook = blockwise::kCodebook;
    for (std::size_t first = 0; first < values.size(); first += kBlock) {
      const auto block = values.subspan(first, std::min(kBlock, values.size() - first));
      store(buffer + layout.maxima + first / kBlock * sizeof(float),
            blockwise::best().encode(block, codes + first));
    }
  } else if (!values.empty()) {
    const bool uniform = spec.compression == Compression::kUniform;
    codebook = (uniform ? bins::encode_uniform : bins::encode_quantile)(values, codes);
  }
  store<Length>(buffer + layout.maxima - sizeof(Length), layout.entries);
  store(buffer + layout.codebook, codebook);
}

void read_codebook_buffer(const CodebookLayout& layout, const std::byte* buffer,
                          std::span<float> out, Write write) {
  Codebook codebook{};
  std::memcpy(codebook.data(), buffer + layout.codebook, layout.entries * sizeof(float));
  for (std::size_t first = 0; first < out.size(); first += kBlock) {
    const float scale =
        layout.blockwise ? load<float>(buffer + layout.maxima + first / kBlock * sizeof(float)) : 1;
    bins::best().look_up(buffer + layout.codes + first, codebook, scale,
                         out.subspan(first, std::min(kBlock, out.size() - first)), write);
  }
}

// Decodes "meanstd16" for dtypes other than fp32. hivemind computes in the tensor's own dtype, and
// this function must give the same values.
void read_meanstd_in_dtype(const BufferSpec& spec, const std::byte* buffer, const TensorView& out) {
  const MeanStdLayout rows(spec.shape);
  std::vector<double> values(out.count());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto [mean, deviation] = rows.scale(buffer, i / rows.length);
    const float normalized = half::from_float16(load<std::uint16_t>(buffer + 2 * i));
    values[i] = spec.dtype == DType::kFloat64
                    ? double{normalized} * deviation + mean
                    : half::from_float16(half::to_float16(normalized * deviation)) + mean;
  }
  const TensorView view(values);
  convert(Operand::dense(view), Operand::dense(out), out.count(), spec.dtype);
}

}  // namespace

std::size_t BufferSpec::buffer_size() const {
  const std::size_t count = count_of(shape);
  if (compression == Compression::kNone) return count * (widened ? 4 : item_size(dtype));
  if (compression == Compression::kFloat16) return 2 * count;
  if (compression == Compression::kMeanStd)
    return MeanStdLayout(shape).deviation_at(MeanStdLayout(shape).count);
  return CodebookLayout(*this).codes + count;
}

void write_buffer(const BufferSpec& spec, const TensorView& x, std::byte* buffer) {
  const Operand input = Operand::dense(x);
  if (is_plain(spec)) {
    run({.count = x.count(), .inputs = {&input, 1}, .encoded = plain_operand(spec, buffer)});
    return;
  }
  std::vector<float> copy(is_float_array(x) ? 0 : x.count());
  convert(input, Operand::dense(copy), copy.size(), DType::kFloat32);
  const std::span values(copy.empty() ? reinterpret_cast<float*>(x.data()) : copy.data(),
                         x.count());

  const DefaultFloatMode float_mode;
  if (spec.compression == Compression::kMeanStd) {
    write_meanstd_buffer(MeanStdLayout(spec.shape), values, buffer);
  } else {
    write_codebook_buffer(spec, values, buffer);
  }
}

void check_buffer(const BufferSpec& spec, std::span<const std::byte> buffer) {
  const std::size_t count = count_of(spec.shape);
  const bool has_codebook = !is_plain(spec) && spec.compression != Compression::kMeanStd;
  const CodebookLayout layout =
      has_codebook ? CodebookLayout::of(spec, buffer) : CodebookLayout(spec);
  const std::size_t size = has_codebook ? layout.codes + count : spec.buffer_size();
  if (buffer.size() != size) {
    reject(cat(describe(spec.dtype, spec.shape), " takes a buffer of ", size, " bytes, not ",
               buffer.size()));
  }
  const auto out_of_range = [&](std::byte code) {
    return static_cast<std::size_t>(code) >= layout.entries;
  };
  if (layout.entries < bins::kBins &&
      std::any_of(buffer.end() - count, buffer.end(), out_of_range)) {
    reject("an index lies beyond its codebook");
  }
}

void read_buffer(const BufferSpec& spec, std::span<const std::byte> buffer, const TensorView& out) {
  const std::size_t count = out.count();
  if (is_plain(spec)) {
    return convert(plain_operand(spec, buffer.data()), Operand::dense(out), count, spec.dtype);
  }
  const DefaultFloatMode float_mode;
  const bool is_meanstd = spec.compression == Compression::kMeanStd;
  if (is_meanstd && spec.dtype != DType::kFloat32) {
    return read_meanstd_in_dtype(spec, buffer.data(), out);
  }

  std::vector<float> copy(spec.dtype == DType::kFloat32 && is_float_array(out) ? 0 : count);
  const std::span values(copy.empty() ? reinterpret_cast<float*>(out.data()) : copy.data(), count);
  const Write write = count >= kNonTemporalCount ? Write::kStream : Write::kSet;
  if (is_meanstd) {
    const MeanStdLayout rows(spec.shape);
    for (std::size_t row = 0; row * rows.length < count; ++row) {
      meanstd::decode_row(&buffer[rows.values_at(row)], rows.scale(buffer.data(), row),
                          values.subspan(row * rows.length, rows.length), write);
    }
  } else {
    read_codebook_buffer(CodebookLayout::of(spec, buffer), buffer.data(), values, write);
  }
  hwy::FlushStream();
  convert(Operand::dense(copy), Operand::dense(out), copy.size(), spec.dtype);
}

}  // namespace thinwire::hivemind
