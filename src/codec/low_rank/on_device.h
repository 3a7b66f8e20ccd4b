#pragma once

// The passes of `PowerStep` for a matrix on a GPU. Only the factors are copied to the host, and
// they have the same bits as the host would compute. Each function synchronizes its CUDA stream.

#include "codec/low_rank/lazy_residual.h"

namespace thinwire::low_rank::on_device {

/// Writes A to `feedback.after`, and (A Q)^T to `pt`. A is the values of `x` from index `skip` on,
/// plus the old residual. Q is the orthonormalized `qt`, in which each linearly dependent row is
/// replaced by a random one drawn from `seed`.
void compute_p(const TensorView& x, std::size_t skip, const Feedback& feedback, Matrix& qt,
               std::uint64_t seed, Matrix& pt);
/// Orthonormalizes `pt`, and computes `qt = pt a`.
void compute_q(const float* a, Matrix& pt, Matrix& qt, Place place);
/// Subtracts the product of the sent factors from `a`. Returns whether the result is finite.
bool subtract_sent(const SentFactors& sent, float* a, Place place);
/// Writes P Q^T to a destination on the device.
void reconstruct(const Factors& factors, const Destination& to);

}  // namespace thinwire::low_rank::on_device
