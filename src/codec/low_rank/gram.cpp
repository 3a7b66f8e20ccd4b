#include "codec/low_rank/gram.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/require.h"

namespace thinwire::low_rank {
namespace {

// A row is dependent if less than this share of its squared norm lies outside the earlier rows.
constexpr double kLeastNewShare = 1e-6;

}  // namespace

void orthonormalizing_transform(std::span<const double> gram, std::size_t count,
                                std::span<double> transform) {
  require(gram.size() == count * count && transform.size() == gram.size(),
          "the Gram matrix and the transform must be square, and of one size");
  std::ranges::fill(transform, 0);
  for (std::size_t i = 0; i < count; ++i) {
    const double* const products = &gram[i * count];
    double* const row = &transform[i * count];
    double remaining = products[i];
    row[i] = 1;
    for (std::size_t j = 0; j < i; ++j) {
      const double* const earlier = &transform[j * count];
      const double overlap = std::inner_product(earlier, earlier + j + 1, products, 0.0);
      remaining -= overlap * overlap;
      for (std::size_t k = 0; k <= j; ++k) row[k] -= overlap * earlier[k];
    }
    const double scale = remaining > kLeastNewShare * products[i] ? 1 / std::sqrt(remaining) : 0;
    for (std::size_t k = 0; k <= i; ++k) row[k] *= scale;
  }
}

}  // namespace thinwire::low_rank
