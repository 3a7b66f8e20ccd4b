#include "store/snapshot.h"

#include <algorithm>

namespace thinwire::kv {

ShardSnapshot::ShardSnapshot(Partitioning layout, Range pieces, std::vector<Array> arrays,
                             StateInfo state_info)
    : layout_(std::move(layout)),
      first_row_(layout_.rows_of(pieces).first),
      arrays_(std::move(arrays)),
      state_info_(state_info) {
  for (std::size_t i = 0; i < pieces.count; ++i) unread_.try_emplace(pieces.first + i);
}

ShardSnapshot::Bytes ShardSnapshot::copy(Range rows) const {
  const std::size_t size = rows.count * row_size();
  Bytes bytes(size * arrays_.size());
  for (std::size_t i = 0; i < arrays_.size(); ++i)
    std::copy_n(layout_.view(arrays_[i].view(), rows, first_row_).data(), size,
                bytes.data() + i * size);
  return bytes;
}

void ShardSnapshot::preserve(Range rows) {
  const auto found = unread_.find(rows.first / layout_.rows_per_piece);
  if (found == unread_.end() || found->second.whole) return;
  Preserved& preserved = found->second;
  if (rows.count != 1) {
    preserved.whole = copy(rows);
  } else if (!preserved.rows.contains(rows.first)) {
    preserved.rows[rows.first] = copy(rows);
  }
}

Message ShardSnapshot::take(std::size_t piece) {
  const auto node = unread_.extract(piece);
  if (!node) throw DecodeError("that piece of its snapshot has already been read");
  Preserved& preserved = node.mapped();
  const Range rows = layout_.rows_of({piece, 1});
  const Buffer payload = make_payload(preserved.whole ? *std::move(preserved.whole) : copy(rows));
  for (const auto& [row, bytes] : preserved.rows) {
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      std::copy_n(bytes.data() + i * row_size(), row_size(),
                  payload.data() + (i * rows.count + row - rows.first) * row_size());
    }
  }
  return {serialize(state_info_), payload};
}

}  // namespace thinwire::kv
