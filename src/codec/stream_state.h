#pragma once

// What one stream remembers, and its saved form. docs/formats.md has the layout.

#include <memory>
#include <utility>
#include <vector>

#include "codec/low_rank/remainder.h"

namespace thinwire {

/// Nothing is written once it is in a record, so records are cheap to copy.
struct StreamState {
  /// In the form that all codecs but "lowrank" take. Null stands for zeros.
  std::shared_ptr<Residual> settled_residual() const {
    return remainder ? remainder->settled() : residual;
  }

  std::uint64_t calls = 0;
  float loss_scale = 1;   ///< The scale of the values that left the residual.
  std::uint64_t age = 0;  ///< How many calls have added to it.
  std::shared_ptr<Residual> residual;
  std::shared_ptr<low_rank::Remainder> remainder;  ///< Instead of `residual`.
  /// After a call of "lowrank": its matrix, and its second factor.
  low_rank::MatrixShape matrix;
  std::shared_ptr<const low_rank::Matrix> qt;
};

struct Owner {
  std::int32_t rank;
  std::int32_t size;
  bool operator==(const Owner&) const = default;
};

std::vector<std::byte> write_stream_state(const StreamState& record, Owner owner);
/// Throws `DecodeError`.
std::pair<StreamState, Owner> read_stream_state(std::span<const std::byte> bytes);

}  // namespace thinwire
