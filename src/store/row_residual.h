#pragma once

#include <unordered_map>

#include "store/wire.h"

namespace thinwire::kv {

/// What error feedback has yet to send of the rows that a worker has pushed, in fp32. It has
/// nothing for other rows, so its size does not depend on the table's.
class RowResidual {
 public:
  explicit RowResidual(std::size_t row_length) : row_length_(row_length) {}

  /// Zeros stand for those that it lacks.
  std::vector<float> get(std::span<const std::int64_t> rows) const;
  void set(std::span<const std::int64_t> rows, std::span<const float> values);

  void write(ByteWriter& writer) const;
  static RowResidual read(ByteReader& reader, const Cuts& cuts);

 private:
  std::size_t row_length_;
  std::unordered_map<std::int64_t, std::size_t> starts_;
  std::vector<float> values_;
};

}  // namespace thinwire::kv
