#pragma once

// The state of one stream, and its serialized form. docs/formats.md has the layout.

#include <memory>
#include <utility>
#include <vector>

#include "codec/low_rank/lazy_residual.h"

namespace thinwire {

/// The state of one stream after a completed call. The arrays are never modified once they are
/// stored here, so copies share them and are cheap.
struct StreamState {
  /// Returns the residual in the form that all codecs but "lowrank" use. Null means all zeros.
  std::shared_ptr<Residual> dense_residual() const {
    return lazy_residual ? lazy_residual->materialize() : residual;
  }

  std::uint64_t calls = 0;  ///< The number of completed calls.
  float loss_scale = 1;     ///< The loss scale of the call that produced the residual.
  /// The calls that have updated the residual since its last reset.
  std::uint64_t age = 0;
  std::shared_ptr<Residual> residual;
  /// Replaces `residual` under "lowrank" on the host.
  std::shared_ptr<low_rank::LazyResidual> lazy_residual;
  /// After a call under "lowrank": the shape of the matrix, and its factor Q, transposed.
  low_rank::MatrixShape matrix;
  std::shared_ptr<const low_rank::Matrix> qt;
};

/// The rank and group size to which a residual belongs.
struct StateOwner {
  std::int32_t rank;
  std::int32_t size;
  bool operator==(const StateOwner&) const = default;
};

std::vector<std::byte> write_stream_state(const StreamState& state, StateOwner owner);
/// Throws `DecodeError` if the bytes are malformed.
std::pair<StreamState, StateOwner> read_stream_state(std::span<const std::byte> bytes);

}  // namespace thinwire
