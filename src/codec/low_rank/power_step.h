#pragma once

// One call of PowerSGD (Vogels et al., 2019) on one stream:
//
//     A = x + residual,   P = orthonormal(A Q),   Q = A^T P,   residual = A - P Q^T
//
// The last subtraction is left to the next call, so there are two passes over the matrix.

#include <vector>

#include "codec/low_rank/remainder.h"
#include "codec/stream_call.h"

namespace thinwire::low_rank {

using Passes = std::vector<Pass>;

/// The passes that it gives out must run in order, once the call is open. It must not move.
class PowerStep {
 public:
  /// The matrix is `count` values of `x`, from number `skip` on. `codec` is from `for_matrix`.
  PowerStep(TensorView x, std::size_t skip, std::size_t count, const Codec& codec,
            StreamCall& call);

  /// Leaves (A Q)^T in `pt`. After that, `x` may change.
  Passes find_p();
  /// Makes `pt` orthonormal, and leaves the new Q^T in `qt`.
  Passes find_q();
  /// Hands the stream its next state.
  void conclude(Sent sent);
  /// All three, where there is nothing to reduce: writes the codec's payload.
  Passes encode(std::byte* payload);

  /// Between the passes, a reduction replaces these by sums over its ranks.
  Matrix& pt() { return pt_; }
  Matrix& qt() { return *qt_; }

 private:
  float* device_matrix() const { return reinterpret_cast<float*>(call_.feedback().after->bytes); }
  void recall_q();
  void project(std::size_t band);
  Blocks<const float> input(const Tile& tile, float* spare) const;
  void set_residual(const Tile& tile, float* spare, Project& job) const;
  void project_back(std::size_t left, std::size_t columns);

  const TensorView x_;
  const std::size_t skip_;
  const Codec codec_;
  const MatrixShape matrix_;
  const std::size_t rank_;
  StreamCall& call_;

  Matrix pt_;
  std::shared_ptr<Matrix> qt_;
  // The factors by which the two passes multiply.
  Matrix q_{0, 0};
  Panels p_;
  Panels next_q_;
};

}  // namespace thinwire::low_rank
