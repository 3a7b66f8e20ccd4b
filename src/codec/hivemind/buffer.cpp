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

// mean-std: f16 values[N], f32 means[R], f32 deviations[R]. A scalar is one row.
struct Rows {
  explicit Rows(const Shape& shape)
      : length(shape.empty() ? 1 : shape.back()),
        count(shape.empty() ? 1 : count_of(Shape(shape.begin(), shape.end() - 1))) {}

  std::size_t values_at(std::size_t row) const { return 2 * length * row; }
  std::size_t mean_at(std::size_t row) const { return values_at(count) + sizeof(float) * row; }
  std::size_t deviation_at(std::size_t row) const { return mean_at(count + row); }
  meanstd::Scale scale(const std::byte* buffer, std::size_t row) const {
    return {load<float>(buffer + mean_at(row)), load<float>(buffer + deviation_at(row))};
  }

  std::size_t length;
  std::size_t count;
};

// The 8-bit codecs: [i64 B,] i64 K, [f32 maxima[B],] f32 codebook[K], u8 codes[N].
struct Tables {
  explicit Tables(const Contents& contents, std::size_t entries = bins::kBins)
      : blockwise(contents.compression == Compression::kBlockwise),
        blocks(blockwise ? ceil_div(count_of(contents.shape), kBlock) : 0),
        entries(entries),
        maxima((blockwise ? 2 : 1) * sizeof(Length)),
        codebook(maxima + blocks * sizeof(float)),
        codes(codebook + entries * sizeof(float)) {}

  static Tables of(const Contents& contents, std::span<const std::byte> buffer) {
    const Tables usual(contents);
    if (buffer.size() < usual.maxima) reject("its buffer is cut short");
    if (usual.blockwise && load<Length>(buffer.data()) != usual.blocks) {
      reject(cat("its buffer should have ", usual.blocks, " blocks"));
    }
    const auto entries = load<Length>(&buffer[usual.maxima - sizeof(Length)]);
    if (entries > bins::kBins) reject("its codebook has more than 256 entries");
    return Tables(contents, entries);
  }

  bool blockwise;
  std::size_t blocks;
  std::size_t entries;
  std::size_t maxima;
  std::size_t codebook;
  std::size_t codes;
};

bool is_plain(const Contents& contents) {
  return contents.compression == Compression::kNone ||
         contents.compression == Compression::kFloat16;
}

Operand plain_operand(const Contents& contents, const std::byte* buffer) {
  static const Codec& fp16 = *new Codec("fp16");
  const DType dtype = contents.widened ? DType::kFloat32 : contents.dtype;
  const bool exact = contents.compression == Compression::kNone;
  return Operand::encoded(exact ? Codec() : fp16, dtype, count_of(contents.shape), buffer, {});
}

void convert(const Operand& from, const Operand& to, std::size_t count, DType precision) {
  run({.count = count, .inputs = {&from, 1}, .decoded = to, .precision = precision});
}

bool is_float_array(const TensorView& tensor) {
  return tensor.dtype() == DType::kFloat32 && tensor.contiguous();
}

void write_rows(const Rows& rows, std::span<const float> values, std::byte* buffer) {
  for (std::size_t row = 0; row < rows.count; ++row) {
    const auto own = values.subspan(row * rows.length, rows.length);
    const meanstd::Scale scale =
        own.empty() ? meanstd::Scale{} : meanstd::encode_row(own, buffer + rows.values_at(row));
    store(buffer + rows.mean_at(row), scale.mean);
    store(buffer + rows.deviation_at(row), scale.deviation);
  }
}

void write_tables(const Contents& contents, std::span<const float> values, std::byte* buffer) {
  const Tables tables(contents);
  std::byte* const codes = buffer + tables.codes;
  Codebook codebook{};
  if (tables.blockwise) {
    store<Length>(buffer, tables.blocks);
    codebook = blockwise::kCodebook;
    for (std::size_t first = 0; first < values.size(); first += kBlock) {
      const auto block = values.subspan(first, std::min(kBlock, values.size() - first));
      store(buffer + tables.maxima + first / kBlock * sizeof(float),
            blockwise::best().encode(block, codes + first));
    }
  } else if (!values.empty()) {
    const bool uniform = contents.compression == Compression::kUniform;
    codebook = (uniform ? bins::encode_uniform : bins::encode_quantile)(values, codes);
  }
  store<Length>(buffer + tables.maxima - sizeof(Length), tables.entries);
  store(buffer + tables.codebook, codebook);
}

void read_tables(const Tables& tables, const std::byte* buffer, std::span<float> out, Write write) {
  Codebook codebook{};
  std::memcpy(codebook.data(), buffer + tables.codebook, tables.entries * sizeof(float));
  for (std::size_t first = 0; first < out.size(); first += kBlock) {
    const float scale =
        tables.blockwise ? load<float>(buffer + tables.maxima + first / kBlock * sizeof(float)) : 1;
    bins::best().look_up(buffer + tables.codes + first, codebook, scale,
                         out.subspan(first, std::min(kBlock, out.size() - first)), write);
  }
}

// hivemind restores rows in the tensor's own dtype, and a reader must come to the same values.
void read_rows_in_dtype(const Contents& contents, const std::byte* buffer, const TensorView& out) {
  const Rows rows(contents.shape);
  std::vector<double> values(out.count());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto [mean, deviation] = rows.scale(buffer, i / rows.length);
    const float distance = half::from_float16(load<std::uint16_t>(buffer + 2 * i));
    values[i] = contents.dtype == DType::kFloat64
                    ? double{distance} * deviation + mean
                    : half::from_float16(half::to_float16(distance * deviation)) + mean;
  }
  const TensorView view(values);
  convert(Operand::dense(view), Operand::dense(out), out.count(), contents.dtype);
}

}  // namespace

std::size_t Contents::buffer_size() const {
  const std::size_t count = count_of(shape);
  if (compression == Compression::kNone) return count * (widened ? 4 : item_size(dtype));
  if (compression == Compression::kFloat16) return 2 * count;
  if (compression == Compression::kMeanStd) return Rows(shape).deviation_at(Rows(shape).count);
  return Tables(*this).codes + count;
}

void write_buffer(const Contents& contents, const TensorView& x, std::byte* buffer) {
  const Operand input = Operand::dense(x);
  if (is_plain(contents)) {
    run({.count = x.count(), .inputs = {&input, 1}, .encoded = plain_operand(contents, buffer)});
    return;
  }
  std::vector<float> copy(is_float_array(x) ? 0 : x.count());
  convert(input, Operand::dense(copy), copy.size(), DType::kFloat32);
  const std::span values(copy.empty() ? reinterpret_cast<float*>(x.data()) : copy.data(),
                         x.count());

  const DefaultFloatMode float_mode;
  if (contents.compression == Compression::kMeanStd) {
    write_rows(Rows(contents.shape), values, buffer);
  } else {
    write_tables(contents, values, buffer);
  }
}

void check_buffer(const Contents& contents, std::span<const std::byte> buffer) {
  const std::size_t count = count_of(contents.shape);
  const bool has_tables = !is_plain(contents) && contents.compression != Compression::kMeanStd;
  const Tables tables = has_tables ? Tables::of(contents, buffer) : Tables(contents);
  const std::size_t size = has_tables ? tables.codes + count : contents.buffer_size();
  if (buffer.size() != size) {
    reject(cat(describe(contents.dtype, contents.shape), " takes a buffer of ", size,
               " bytes, not ", buffer.size()));
  }
  const auto beyond = [&](std::byte code) {
    return static_cast<std::size_t>(code) >= tables.entries;
  };
  if (tables.entries < bins::kBins && std::any_of(buffer.end() - count, buffer.end(), beyond)) {
    reject("an index lies beyond its codebook");
  }
}

void read_buffer(const Contents& contents, std::span<const std::byte> buffer,
                 const TensorView& out) {
  const std::size_t count = out.count();
  if (is_plain(contents)) {
    return convert(plain_operand(contents, buffer.data()), Operand::dense(out), count,
                   contents.dtype);
  }
  const DefaultFloatMode float_mode;
  const bool by_rows = contents.compression == Compression::kMeanStd;
  if (by_rows && contents.dtype != DType::kFloat32) {
    return read_rows_in_dtype(contents, buffer.data(), out);
  }

  std::vector<float> copy(contents.dtype == DType::kFloat32 && is_float_array(out) ? 0 : count);
  const std::span values(copy.empty() ? reinterpret_cast<float*>(out.data()) : copy.data(), count);
  const Write write = count >= kBeyondCache ? Write::kStream : Write::kSet;
  if (by_rows) {
    const Rows rows(contents.shape);
    for (std::size_t row = 0; row * rows.length < count; ++row) {
      meanstd::decode_row(&buffer[rows.values_at(row)], rows.scale(buffer.data(), row),
                          values.subspan(row * rows.length, rows.length), write);
    }
  } else {
    read_tables(Tables::of(contents, buffer), buffer.data(), values, write);
  }
  hwy::FlushStream();
  convert(Operand::dense(copy), Operand::dense(out), copy.size(), contents.dtype);
}

}  // namespace thinwire::hivemind
