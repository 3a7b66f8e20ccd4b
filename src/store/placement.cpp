#include "store/placement.h"

#include <algorithm>

#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::kv {
namespace {

// Divides `total` items evenly into `parts`, and returns the items of the `selected` parts.
Range portion(std::size_t total, Range selected, std::size_t parts) {
  const std::size_t first = total * selected.first / parts;
  return {first, total * (selected.first + selected.count) / parts - first};
}

}  // namespace

Partitioning::Partitioning(DType dtype, Shape value_shape)
    : dtype(dtype),
      shape(std::move(value_shape)),
      rows(shape.empty() ? 1 : shape[0]),
      row_length(shape.empty() ? 1 : count_of({shape.begin() + 1, shape.end()})),
      rows_per_piece(std::max<std::size_t>(row_length == 0 ? rows : kPieceValues / row_length, 1)),
      pieces(std::max<std::size_t>(ceil_div(rows, rows_per_piece), 1)),
      sections(std::min(pieces, kMaxSections)) {
  count_of(shape);  // Throws if the shape is invalid.
}

Range Partitioning::rows_of(Range piece_range) const {
  const std::size_t first = piece_range.first * rows_per_piece;
  return {first, std::min(piece_range.count * rows_per_piece, rows - first)};
}

Range Partitioning::pieces_of(Range section_range) const {
  return portion(pieces, section_range, sections);
}

Shape Partitioning::shape_of(std::size_t row_count) const {
  const auto count = static_cast<std::int64_t>(row_count);
  return row_length == 1 ? Shape{count} : Shape{count, static_cast<std::int64_t>(row_length)};
}

TensorView Partitioning::view(const TensorView& array, Range row_range, std::size_t origin) const {
  const std::size_t offset = (row_range.first - origin) * row_length * item_size(array.dtype());
  return TensorView(array.data() + offset, array.dtype(), shape_of(row_range.count))
      .at(array.place());
}

// The worst cases are four arrays of fp64, and a codec with short blocks and large tables.
std::size_t Partitioning::max_payload_size(std::size_t row_count) const {
  return (std::size_t{1} << 20) + row_count * (sizeof(std::int64_t) + 32 * row_length);
}

std::vector<ShardRange> place_shards(const std::string& key, const Partitioning& layout,
                                     const StoreOptions& options) {
  const std::size_t servers = options.servers.size();
  const std::size_t used =
      count_of(layout.shape) < options.shard_above ? 1 : std::min(servers, layout.sections);
  const std::size_t first = random_word(hash(key), 0) % servers;
  std::vector<ShardRange> shards;
  for (std::size_t i = 0; i < used; ++i) {
    const Range sections = portion(layout.sections, {i, 1}, used);
    const Range pieces = layout.pieces_of(sections);
    shards.push_back(
        {options.servers[(first + i) % servers], sections, pieces, layout.rows_of(pieces)});
  }
  return shards;
}

Range indices_in(std::span<const std::int64_t> rows, Range range) {
  const auto index_of = [&](std::size_t row) -> std::size_t {
    return std::lower_bound(rows.begin(), rows.end(), static_cast<std::int64_t>(row)) -
           rows.begin();
  };
  return {index_of(range.first), index_of(range.first + range.count) - index_of(range.first)};
}

}  // namespace thinwire::kv
