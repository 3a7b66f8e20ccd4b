#include "store/row_residual.h"

#include <algorithm>

#include "codec/tile_math.h"
#include "core/maps.h"

namespace thinwire::kv {

std::vector<float> RowResidual::get(std::span<const std::int64_t> rows) const {
  std::vector<float> values(rows.size() * row_length_);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (const auto found = offsets_.find(rows[i]); found != offsets_.end())
      std::copy_n(values_.data() + found->second, row_length_, values.data() + i * row_length_);
  }
  return values;
}

void RowResidual::set(std::span<const std::int64_t> rows, std::span<const float> values) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto [entry, added] = offsets_.emplace(rows[i], values_.size());
    if (added) values_.resize(values_.size() + row_length_);
    std::copy_n(values.data() + i * row_length_, row_length_, values_.data() + entry->second);
  }
}

void RowResidual::write(ByteWriter& writer) const {
  std::vector<std::int64_t> rows = keys_of(offsets_);
  std::sort(rows.begin(), rows.end());
  put_row_numbers(writer, rows);
  const std::vector<float> values = get(rows);
  writer.put_bytes(std::as_bytes(std::span(values)));
}

RowResidual RowResidual::read(ByteReader& reader, const Partitioning& layout) {
  const std::vector<std::int64_t> rows = get_row_numbers(reader, {0, layout.rows});
  const auto bytes = reader.get_bytes(rows.size() * layout.row_length * sizeof(float));
  std::vector<float> values(rows.size() * layout.row_length);
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(values.data()));
  if (!tile_math::all_finite(values)) reader.fail("its residual is not finite");
  RowResidual residual(layout.row_length);
  residual.set(rows, values);
  return residual;
}

}  // namespace thinwire::kv
