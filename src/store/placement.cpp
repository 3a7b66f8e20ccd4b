#include "store/placement.h"

#include <algorithm>

#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::kv {
namespace {

// Those of `total` that go with `some` of `parts`, as evenly as can be.
Range portion(std::size_t total, Range some, std::size_t parts) {
  const std::size_t first = total * some.first / parts;
  return {first, total * (some.first + some.count) / parts - first};
}

}  // namespace

Cuts::Cuts(DType dtype, Shape whole)
    : dtype(dtype),
      shape(std::move(whole)),
      rows(shape.empty() ? 1 : shape[0]),
      row_length(shape.empty() ? 1 : count_of({shape.begin() + 1, shape.end()})),
      rows_per_piece(std::max<std::size_t>(row_length == 0 ? rows : kPieceValues / row_length, 1)),
      pieces(std::max<std::size_t>(ceil_div(rows, rows_per_piece), 1)),
      sections(std::min(pieces, kMostSections)) {
  count_of(shape);  // Checks it.
}

Range Cuts::rows_of(Range some_pieces) const {
  const std::size_t first = some_pieces.first * rows_per_piece;
  return {first, std::min(some_pieces.count * rows_per_piece, rows - first)};
}

Range Cuts::pieces_of(Range some_sections) const {
  return portion(pieces, some_sections, sections);
}

Shape Cuts::shape_of(std::size_t row_count) const {
  const auto count = static_cast<std::int64_t>(row_count);
  return row_length == 1 ? Shape{count} : Shape{count, static_cast<std::int64_t>(row_length)};
}

TensorView Cuts::view(const TensorView& array, Range some_rows, std::size_t origin) const {
  const std::size_t skipped = (some_rows.first - origin) * row_length * item_size(array.dtype());
  return TensorView(array.data() + skipped, array.dtype(), shape_of(some_rows.count))
      .at(array.place());
}

// Four arrays of fp64, or a codec with short blocks and large tables.
std::size_t Cuts::largest_body(std::size_t row_count) const {
  return (std::size_t{1} << 20) + row_count * (sizeof(std::int64_t) + 32 * row_length);
}

std::vector<Share> shares_of(const std::string& key, const Cuts& cuts,
                             const StoreOptions& options) {
  const std::size_t servers = options.servers.size();
  const std::size_t used =
      count_of(cuts.shape) < options.shard_above ? 1 : std::min(servers, cuts.sections);
  const std::size_t first = random_word(hash(key), 0) % servers;
  std::vector<Share> shares;
  for (std::size_t i = 0; i < used; ++i) {
    const Range sections = portion(cuts.sections, {i, 1}, used);
    const Range pieces = cuts.pieces_of(sections);
    shares.push_back(
        {options.servers[(first + i) % servers], sections, pieces, cuts.rows_of(pieces)});
  }
  return shares;
}

Range places_in(std::span<const std::int64_t> rows, Range range) {
  const auto place = [&](std::size_t row) -> std::size_t {
    return std::lower_bound(rows.begin(), rows.end(), static_cast<std::int64_t>(row)) -
           rows.begin();
  };
  return {place(range.first), place(range.first + range.count) - place(range.first)};
}

}  // namespace thinwire::kv
