// The encoded form of a tensor: a header, then the codec's payload. docs/formats.md has the layout.

#include "thinwire/codec/encode.h"

#include <random>
#include <stdexcept>

#include "codec/step.h"
#include "codec/stream_call.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire {
namespace {

constexpr std::string_view kMagic = "TWT";
constexpr std::uint8_t kVersion = 1;
constexpr std::size_t kPayloadAlignment = 8;

std::uint32_t checksum(std::span<const std::byte> bytes) {
  return static_cast<std::uint32_t>(hash(text_of(bytes)));
}

std::size_t padding_before_checksum(std::size_t size) {
  return round_up(size + sizeof(std::uint32_t), kPayloadAlignment) - sizeof(std::uint32_t) - size;
}

std::vector<std::byte> write_header(const EncodedInfo& info) {
  // Feedback is the sender's business.
  const std::string name = info.codec.exact() ? info.codec.name() : info.codec.format()->name();
  ByteWriter writer;
  writer.put_bytes(bytes_of(kMagic)).put(kVersion).put(info.dtype);
  writer.put<std::uint8_t>(info.shape.size()).put<std::uint16_t>(name.size()).put(info.seed);
  writer.put_bytes(std::as_bytes(std::span(info.shape))).put_bytes(bytes_of(name));
  writer.put_bytes(std::vector<std::byte>(padding_before_checksum(writer.bytes().size())));
  return writer.put(checksum(writer.bytes())).take();
}

std::pair<EncodedInfo, std::span<const std::byte>> parse(std::span<const std::byte> data) {
  ByteReader reader(data, "encoded tensor");
  const auto consumed = [&] { return data.first(data.size() - reader.rest().size()); };
  reader.expect_format(kMagic, kVersion);
  EncodedInfo info{.dtype = reader.get<DType>(), .shape = Shape(reader.get<std::uint8_t>())};
  const auto name_size = reader.get<std::uint16_t>();
  info.seed = reader.get<std::uint64_t>();
  for (std::int64_t& length : info.shape) length = reader.get<std::int64_t>();
  const std::string_view name = text_of(reader.get_bytes(name_size));
  reader.get_bytes(padding_before_checksum(consumed().size()));
  const std::uint32_t expected = checksum(consumed());
  if (reader.get<std::uint32_t>() != expected) reader.fail("its header is damaged");

  if (static_cast<std::size_t>(info.dtype) >= kDTypeCount) reader.fail("its dtype is unknown");
  std::size_t count = 0;
  try {
    count = count_of(info.shape);
    info.codec = Codec(name);
  } catch (const std::invalid_argument& error) {
    reader.fail(error.what());
  }
  if (info.codec.has_feedback() || info.codec != info.codec.for_dtype(info.dtype)) {
    reader.fail(cat("no ", dtype_name(info.dtype), " tensor is stored as ", info.codec.name()));
  }
  if (const std::size_t size = payload_size(info.codec, info.dtype, count);
      size != reader.rest().size()) {
    reader.fail(cat(describe(info.dtype, info.shape), " as ", info.codec.name(), " takes ", size,
                    " bytes after the header, not ", reader.rest().size()));
  }
  return {info, reader.rest()};
}

void check_apart(const TensorView& tensor, std::span<const std::byte> bytes) {
  if (tensor.overlaps({bytes.data(), DType::kUInt8, {std::ssize(bytes)}})) {
    throw std::invalid_argument("the tensor and its encoded bytes must not share memory");
  }
}

// Returns the part of `out` that is used, and whether the new residual, if any, is finite.
std::pair<std::span<std::byte>, bool> write(const TensorView& x, const Codec& wanted,
                                            std::span<std::byte> out, std::uint64_t seed,
                                            const Feedback& feedback) {
  const Codec codec = wanted.for_dtype(x.dtype());
  if (!codec.randomized()) seed = 0;
  const auto header = write_header({x.dtype(), x.shape(), codec, seed});
  const std::size_t size = header.size() + payload_size(codec, x.dtype(), x.count());
  if (out.size() < size) {
    throw std::invalid_argument(cat("out has ", out.size(), " bytes, and ",
                                    describe(x.dtype(), x.shape()), " as ", codec.name(), " needs ",
                                    size));
  }
  out = out.first(size);
  check_apart(x, out);
  std::memcpy(out.data(), header.data(), header.size());
  const Operand input = Operand::dense(x);
  const bool finite = run({
      .count = x.count(),
      .inputs = {&input, 1},
      .encoded = Operand::encoded(codec, x.dtype(), out.data() + header.size(), {seed}),
      .precision = x.dtype(),
      .feedback = feedback,
  });
  return {out, finite};
}

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return (std::uint64_t{entropy()} << 32) | entropy();
}

}  // namespace

std::size_t encoded_size(DType dtype, const Shape& shape, const Codec& codec) {
  const Codec applied = codec.for_dtype(dtype);
  const std::size_t payload = payload_size(applied, dtype, count_of(shape));
  return write_header({dtype, shape, applied}).size() + payload;
}

std::span<std::byte> encode(const TensorView& x, const Codec& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed) {
  if (codec.has_feedback()) {
    throw std::invalid_argument(
        cat("'", codec.name(), "' keeps a residual between calls: use an Encoder"));
  }
  if (!seed && codec.randomized()) seed = fresh_seed();
  // Mixed, so that no two seeds that people would pick give shifted copies of one sequence.
  return write(x, codec, out, random_word(seed.value_or(0), 0), {}).first;
}

std::vector<std::byte> encode(const TensorView& x, const Codec& codec,
                              std::optional<std::uint64_t> seed) {
  std::vector<std::byte> out(encoded_size(x.dtype(), x.shape(), codec));
  encode(x, codec, out, seed);
  return out;
}

EncodedInfo inspect(std::span<const std::byte> data) { return parse(data).first; }

void decode(std::span<const std::byte> data, const TensorView& out) {
  const auto [info, payload] = parse(data);
  const bool widens = is_floating(info.dtype) && is_floating(out.dtype()) &&
                      item_size(out.dtype()) > item_size(info.dtype);
  if (out.shape() != info.shape || (out.dtype() != info.dtype && !widens)) {
    throw std::invalid_argument(cat("the data holds ", describe(info.dtype, info.shape),
                                    ", and out is ", describe(out.dtype(), out.shape())));
  }
  out.check_writable();
  check_apart(out, data);
  const Operand input = Operand::encoded(info.codec, info.dtype, payload.data(), {info.seed});
  run({.count = out.count(),
       .inputs = {&input, 1},
       .decoded = Operand::dense(out),
       .precision = info.dtype});
}

Encoder::Encoder(Codec codec, std::uint64_t seed) : codec_(std::move(codec)), streams_(seed) {}

std::span<std::byte> Encoder::encode(const TensorView& x, std::span<std::byte> out) {
  StreamCall call(streams_, "", {x.count(), codec_.for_dtype(x.dtype()).has_feedback()});
  call.open();
  const auto [used, finite] = write(x, codec_, out, call.seed(0), call.feedback());
  call.commit(finite);
  return used;
}

std::vector<std::byte> Encoder::encode(const TensorView& x) {
  std::vector<std::byte> out(encoded_size(x.dtype(), x.shape(), codec_));
  encode(x, out);
  return out;
}

}  // namespace thinwire
