#include "codec/hivemind/message.h"

#include "core/bytes.h"

namespace thinwire::hivemind {
namespace {

constexpr std::string_view kDataName = "hivemind tensor";

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
// A protobuf tag is a field's number and its wire type. The shape may come packed, or as one field
// for each dimension.
enum Tag : std::uint8_t {
  kBuffer = 1 << 3 | kDelimited,
  kPackedDims = 2 << 3 | kDelimited,
  kOneDim = 2 << 3 | kVarint,
  kRequiresGrad = 3 << 3 | kVarint,
  kDType = 4 << 3 | kDelimited,
  kCompression = 5 << 3 | kVarint,
  kChunks = 6 << 3 | kVarint,
};

std::uint64_t get_varint(ByteReader& reader) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = reader.get<std::uint8_t>();
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  reader.fail("a number has more than ten bytes");
}

ByteWriter& put_varint(ByteWriter& writer, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) writer.put<std::uint8_t>(value | 0x80);
  return writer.put<std::uint8_t>(value);
}

void add_dim(Shape& shape, std::uint64_t length) {
  if (length > UINT32_MAX) reject("a dimension is longer than 32 bits can say");
  if (shape.size() == kMaxAxes) reject(cat("it has more than ", kMaxAxes, " dimensions"));
  shape.push_back(static_cast<std::int64_t>(length));
}

}  // namespace

void reject(std::string_view reason) { ByteReader({}, kDataName).fail(reason); }

Message Message::parse(std::span<const std::byte> data) {
  Message message;
  for (ByteReader reader(data, kDataName); !reader.rest().empty();) {
    const std::uint64_t tag = get_varint(reader);
    const std::uint64_t wire_type = tag & 7;
    const bool known = wire_type == kVarint || wire_type == kDelimited || wire_type == kFixed64 ||
                       wire_type == kFixed32;
    if (!known || tag < 8) reject("it is not a protobuf message");
    // The value of a varint field, or the length in bytes of any other field.
    const std::uint64_t number = wire_type == kFixed64   ? 8
                                 : wire_type == kFixed32 ? 4
                                                         : get_varint(reader);
    const auto bytes = reader.get_bytes(wire_type == kVarint ? 0 : number);
    // As in protobuf, unknown fields are skipped, and a scalar field's last occurrence counts.
    if (tag == kBuffer) message.buffer = bytes;
    if (tag == kOneDim) add_dim(message.shape, number);
    if (tag == kRequiresGrad) message.requires_grad = number != 0;
    if (tag == kDType) message.dtype = text_of(bytes);
    if (tag == kCompression) message.compression = number;
    if (tag == kChunks) message.chunks = number;
    for (ByteReader dims(bytes, kDataName); tag == kPackedDims && !dims.rest().empty();) {
      add_dim(message.shape, get_varint(dims));
    }
  }
  return message;
}

std::vector<std::byte> Message::prefix(std::size_t buffer_size) {
  ByteWriter writer;
  if (buffer_size > 0) put_varint(writer.put(kBuffer), buffer_size);
  return writer.take();
}

std::vector<std::byte> Message::suffix() const {
  ByteWriter writer;
  const auto put_number = [&](Tag tag, std::uint64_t number) {
    if (number != 0) put_varint(writer.put(tag), number);
  };
  const auto put_bytes = [&](Tag tag, std::span<const std::byte> bytes) {
    put_number(tag, bytes.size());
    writer.put_bytes(bytes);
  };
  ByteWriter dims;
  for (const std::int64_t length : shape) put_varint(dims, length);
  put_bytes(kPackedDims, dims.bytes());
  put_number(kRequiresGrad, requires_grad);
  put_bytes(kDType, bytes_of(dtype));
  put_number(kCompression, compression);
  put_number(kChunks, chunks);
  return writer.take();
}

std::vector<std::byte> Message::serialize() const {
  std::vector<std::byte> bytes = prefix(buffer.size());
  const std::vector<std::byte> rest = suffix();
  bytes.reserve(bytes.size() + buffer.size() + rest.size());
  bytes.insert(bytes.end(), buffer.begin(), buffer.end());
  bytes.insert(bytes.end(), rest.begin(), rest.end());
  return bytes;
}

}  // namespace thinwire::hivemind
