#pragma once

// Error feedback for sparse pushes.

#include <unordered_map>

#include "store/wire.h"

namespace thinwire::kv {

/// The error-feedback residual of each row that a worker has pushed, in fp32. Other rows take no
/// memory, so the size does not depend on the table's.
class RowResidual {
 public:
  explicit RowResidual(std::size_t row_length) : row_length_(row_length) {}

  /// Returns the residuals of the rows, with zeros for a row that has none.
  std::vector<float> get(std::span<const std::int64_t> rows) const;
  void set(std::span<const std::int64_t> rows, std::span<const float> values);

  void write(ByteWriter& writer) const;
  static RowResidual read(ByteReader& reader, const Partitioning& layout);

 private:
  std::size_t row_length_;
  std::unordered_map<std::int64_t, std::size_t> offsets_;  ///< Each row's offset in `values_`.
  std::vector<float> values_;
};

}  // namespace thinwire::kv
