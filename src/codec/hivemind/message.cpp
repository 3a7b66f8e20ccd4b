#include "codec/hivemind/message.h"

#include "core/bytes.h"

namespace thinwire::hivemind {
namespace {

constexpr std::string_view kWhat = "hivemind tensor";

enum Wire : std::uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
enum Tag : std::uint8_t {
  kBuffer = 1 << 3 | kDelimited,
  kAxes = 2 << 3 | kDelimited,
  kOneAxis = 2 << 3 | kVarint,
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

void add_axis(Shape& shape, std::uint64_t length) {
  if (length > UINT32_MAX) reject("an axis is longer than 32 bits can say");
  if (shape.size() == kMaxAxes) reject(cat("it has more than ", kMaxAxes, " axes"));
  shape.push_back(static_cast<std::int64_t>(length));
}

}  // namespace

void reject(std::string_view why) { ByteReader({}, kWhat).fail(why); }

Message Message::parse(std::span<const std::byte> data) {
  Message message;
  for (ByteReader reader(data, kWhat); !reader.rest().empty();) {
    const std::uint64_t tag = get_varint(reader);
    const std::uint64_t wire = tag & 7;
    const bool known =
        wire == kVarint || wire == kDelimited || wire == kFixed64 || wire == kFixed32;
    if (!known || tag < 8) reject("it is not a protobuf message");
    const std::uint64_t number = wire == kFixed64 ? 8 : wire == kFixed32 ? 4 : get_varint(reader);
    const auto bytes = reader.get_bytes(wire == kVarint ? 0 : number);
    // As protobuf has it, other fields are skipped, and of a repeated one the last counts.
    if (tag == kBuffer) message.buffer = bytes;
    if (tag == kOneAxis) add_axis(message.shape, number);
    if (tag == kRequiresGrad) message.requires_grad = number != 0;
    if (tag == kDType) message.dtype = text_of(bytes);
    if (tag == kCompression) message.compression = number;
    if (tag == kChunks) message.chunks = number;
    for (ByteReader axes(bytes, kWhat); tag == kAxes && !axes.rest().empty();) {
      add_axis(message.shape, get_varint(axes));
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
  ByteWriter axes;
  for (const std::int64_t length : shape) put_varint(axes, length);
  put_bytes(kAxes, axes.bytes());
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
