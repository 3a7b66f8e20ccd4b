#include "codec/envelope.h"

#include <atomic>
#include <stdexcept>

#include "codec/tile_math.h"
#include "core/parallel.h"
#include "core/random.h"

namespace thinwire {
namespace {

constexpr std::string_view kMagic = "TWT";
constexpr std::uint8_t kVersion = 1;
constexpr std::size_t kPayloadAlignment = 8;
constexpr std::size_t kBytesPerTask = std::size_t{1} << 20;

std::uint32_t header_checksum(std::span<const std::byte> bytes) {
  return static_cast<std::uint32_t>(hash(text_of(bytes)));
}

std::size_t padding_before_checksum(std::size_t size) {
  return round_up(size + sizeof(std::uint32_t), kPayloadAlignment) - sizeof(std::uint32_t) - size;
}

void check_no_overlap(const TensorView& tensor, std::span<const std::byte> bytes) {
  if (tensor.overlaps({bytes.data(), DType::kUInt8, {std::ssize(bytes)}})) {
    throw std::invalid_argument("the tensor and its encoded bytes must not share memory");
  }
}

}  // namespace

std::vector<std::byte> Envelope::header() const {
  const std::string name = info.codec.format_name();
  ByteWriter writer;
  writer.put_bytes(bytes_of(kMagic)).put(kVersion).put(info.dtype);
  writer.put<std::uint8_t>(info.shape.size()).put<std::uint16_t>(name.size());
  writer.put(info.seed).put(payload_size).put(payload_checksum);
  writer.put_bytes(std::as_bytes(std::span(info.shape))).put_bytes(bytes_of(name));
  writer.put_bytes(std::vector<std::byte>(padding_before_checksum(writer.bytes().size())));
  return writer.put(header_checksum(writer.bytes())).take();
}

Envelope Envelope::read(ByteReader& reader) {
  const auto start = reader.rest();
  const auto consumed = [&] { return start.first(start.size() - reader.rest().size()); };
  reader.expect_format(kMagic, kVersion);
  Envelope envelope{{.dtype = reader.get<DType>(), .shape = Shape(reader.get<std::uint8_t>())}};
  EncodedInfo& info = envelope.info;
  const auto name_size = reader.get<std::uint16_t>();
  info.seed = reader.get<std::uint64_t>();
  envelope.payload_size = reader.get<std::uint64_t>();
  envelope.payload_checksum = reader.get<std::uint64_t>();
  for (std::int64_t& length : info.shape) length = reader.get<std::int64_t>();
  const std::string_view name = text_of(reader.get_bytes(name_size));
  reader.get_bytes(padding_before_checksum(consumed().size()));
  const std::uint32_t expected = header_checksum(consumed());
  if (reader.get<std::uint32_t>() != expected) reader.fail("its header is damaged");

  if (static_cast<std::size_t>(info.dtype) >= kDTypeCount) reader.fail("its dtype is unknown");
  try {
    count_of(info.shape);
    info.codec = Codec(name).for_whole(info.dtype, info.shape);
  } catch (const std::invalid_argument& error) {
    reader.fail(error.what());
  }
  if (info.codec.format_name() != name) {
    reader.fail(cat("no ", dtype_name(info.dtype), " tensor is stored as ", printable(name)));
  }
  return envelope;
}

Envelope Envelope::open(std::span<const std::byte> data) {
  ByteReader reader(data, "encoded tensor");
  Envelope envelope = read(reader);
  const auto& [dtype, shape, codec, seed] = envelope.info;
  if (envelope.payload_size != reader.rest().size()) {
    reader.fail(cat("it should have ", envelope.payload_size, " bytes after the header, not ",
                    reader.rest().size()));
  }
  if (measure_payload(codec, dtype, count_of(shape), reader.rest()) != envelope.payload_size) {
    reader.fail(cat("its ", envelope.payload_size, " bytes cannot be ", describe(dtype, shape),
                    " as ", codec.name()));
  }
  return envelope;
}

Operand Envelope::operand(std::span<const std::byte> data) const {
  const auto& [dtype, shape, codec, seed] = info;
  return Operand::encoded(codec, dtype, count_of(shape), data.last(payload_size).data(), {seed});
}

void Envelope::verify(std::span<const std::byte> data) const {
  const auto payload = data.last(payload_size);
  std::atomic<std::uint64_t> sum = 0;
  parallel_for(ceil_div(payload.size(), kBytesPerTask), [&](std::size_t task) {
    const std::size_t at = task * kBytesPerTask;
    sum +=
        tile_math::checksum(payload.subspan(at, std::min(kBytesPerTask, payload.size() - at)), at);
  });
  if (sum != payload_checksum) throw DecodeError("invalid encoded tensor: its payload is damaged");
}

void check_decode_output(const TensorView& out, DType dtype, const Shape& shape,
                         std::span<const std::byte> data) {
  const bool widens =
      is_floating(dtype) && is_floating(out.dtype()) && item_size(out.dtype()) > item_size(dtype);
  if (out.shape() != shape || (out.dtype() != dtype && !widens)) {
    throw std::invalid_argument(cat("the data holds ", describe(dtype, shape), ", and out is ",
                                    describe(out.dtype(), out.shape())));
  }
  out.check_writable();
  check_no_overlap(out, data);
}

std::span<std::byte> checked_encode_output(const TensorView& x, const Codec& codec,
                                           std::size_t size, std::span<std::byte> out) {
  if (out.size() < size) {
    throw std::invalid_argument(cat("out has ", out.size(), " bytes, and ",
                                    describe(x.dtype(), x.shape()), " as ", codec.name(), " needs ",
                                    size));
  }
  check_no_overlap(x, out.first(size));
  return out.first(size);
}

}  // namespace thinwire
