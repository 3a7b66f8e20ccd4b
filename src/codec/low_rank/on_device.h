#pragma once

// The passes of `PowerStep` for a matrix on a device. Only factors come to the host, and they have
// the bits that it would have computed. Each call waits for its stream.

#include "codec/low_rank/remainder.h"

namespace thinwire::low_rank::on_device {

/// Leaves x plus the residual in `feedback.after`, and (A Q)^T in `pt`. `qt` is the start, which is
/// first made orthonormal as with `seed`.
void find_p(const TensorView& x, std::size_t skip, const Feedback& feedback, Matrix& qt,
            std::uint64_t seed, Matrix& pt);
/// Makes `pt` orthonormal, and fills `qt`.
void find_q(const float* a, Matrix& pt, Matrix& qt, Place place);
/// Returns whether what is left of `a` is finite.
bool deduct(const Sent& sent, float* a, Place place);
void expand(const Factors& factors, const Destination& to);

}  // namespace thinwire::low_rank::on_device
