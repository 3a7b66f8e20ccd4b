#pragma once

// Orthonormalization from a Gram matrix, for vectors that stay on their device.

#include <cstddef>
#include <span>

namespace thinwire::low_rank {

/// Computes the lower triangular T for which the rows of T M are orthonormal, given M M^T. Both
/// matrices are row-major, with `count` rows and columns. A row of M that nearly depends on the
/// earlier rows gets a row of zeros. Unlike LAPACK, every processor gives the same bits.
void orthonormalizing_transform(std::span<const double> gram, std::size_t count,
                                std::span<double> transform);

}  // namespace thinwire::low_rank
