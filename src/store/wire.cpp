#include "store/wire.h"

#include <algorithm>

#include "codec/arrays.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"

namespace thinwire::kv {

std::size_t array_size(const Partitioning& layout, std::size_t piece) {
  return layout.rows_of({piece, 1}).count * layout.row_length *
         item_size(accumulator_dtype(layout.dtype));
}

ByteWriter& put_partitioning(ByteWriter& writer, const Partitioning& layout) {
  writer.put(layout.dtype).put<std::uint8_t>(layout.shape.size());
  return writer.put_bytes(std::as_bytes(std::span(layout.shape)));
}

Partitioning get_partitioning(ByteReader& reader) {
  const auto dtype = reader.get<DType>();
  Shape shape(reader.get<std::uint8_t>());
  for (std::int64_t& length : shape) length = reader.get<std::int64_t>();
  if (static_cast<std::size_t>(dtype) >= kDTypeCount) reader.fail("it has an unknown dtype");
  try {
    return {dtype, std::move(shape)};
  } catch (const std::invalid_argument& error) {
    reader.fail(error.what());
  }
}

Buffer raw_payload(const TensorView& values, std::span<const std::byte> prefix) {
  Buffer payload = RpcService::allocate(prefix.size() + values.size_bytes());
  std::ranges::copy(prefix, payload.data());
  copy_values({payload.data() + prefix.size(), values.dtype(), values.shape()}, values);
  return payload;
}

TensorView raw_view(std::span<const std::byte> bytes, DType dtype, const Shape& shape) {
  if (bytes.size() != count_of(shape) * item_size(dtype))
    throw DecodeError("the values do not fit their key");
  return {bytes.data(), dtype, shape};
}

Buffer make_payload(std::span<const std::byte> bytes) {
  Buffer payload = RpcService::allocate(bytes.size());
  std::ranges::copy(bytes, payload.data());
  return payload;
}

void put_rows(ByteWriter& writer, const Partitioning& layout, Range sections, const Rows& rows,
              const Codec& codec, std::uint64_t seed, const TensorView* decoded) {
  const std::size_t step = codec.exact() ? sections.count : 1;
  for (std::size_t first = sections.first; first < sections.first + sections.count; first += step) {
    const Range group = indices_in(rows.numbers, layout.rows_of(layout.pieces_of({first, step})));
    if (group.count == 0) continue;
    const Buffer values = encoded(layout.view(rows.values, group), codec, random_word(seed, first));
    writer.put<std::uint64_t>(group.count)
        .put<std::uint64_t>(values.size())
        .put_bytes(values.bytes());
    if (decoded != nullptr) decode(values.bytes(), layout.view(*decoded, group));
  }
}

void get_rows(ByteReader& reader, const Partitioning& layout, const TensorView& out,
              std::size_t count) {
  for (std::size_t done = 0; done < count;) {
    const auto group = reader.get<std::uint64_t>();
    if (group > count - done) reader.fail("it has too many rows");
    decode_into(reader.get_bytes(reader.get<std::uint64_t>()), layout.view(out, {done, group}));
    done += group;
  }
}

void put_row_numbers(ByteWriter& writer, std::span<const std::int64_t> numbers) {
  writer.put<std::uint64_t>(numbers.size()).put_bytes(std::as_bytes(numbers));
}

std::vector<std::int64_t> get_row_numbers(ByteReader& reader, Range range) {
  const auto count = reader.get<std::uint64_t>();
  if (count > range.count) reader.fail("it has too many rows");
  const auto bytes = reader.get_bytes(count * sizeof(std::int64_t));
  std::vector<std::int64_t> numbers(count);
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(numbers.data()));
  if (std::adjacent_find(numbers.begin(), numbers.end(), std::greater_equal()) != numbers.end() ||
      indices_in(numbers, range).count != count) {
    reader.fail("its rows are out of order, or out of range");
  }
  return numbers;
}

}  // namespace thinwire::kv
