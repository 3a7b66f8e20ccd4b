// The spectral gap of a topology. The norm of A = W - 11'/n is the square root of the largest
// eigenvalue of A'A. The Lanczos iteration reduces A'A to a small tridiagonal matrix, and bisection
// finds that matrix's largest eigenvalue.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "thinwire/gossip/topology.h"

namespace thinwire {
namespace {

using Vector = std::vector<double>;

struct Edge {
  int from;
  int to;
  double weight;
};

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Returns A x, or A' x if `transposed`.
Vector multiply(const std::vector<Edge>& edges, const Vector& x, bool transposed) {
  Vector y(x.size(), -std::accumulate(x.begin(), x.end(), 0.0) / std::ssize(x));
  for (const auto& [from, to, weight] : edges)
    y[transposed ? to : from] += weight * x[transposed ? from : to];
  return y;
}

// The largest eigenvalue of a symmetric tridiagonal matrix. `off_diagonal[i]` joins row i to the
// previous row.
double largest_eigenvalue(const Vector& diagonal, const Vector& off_diagonal) {
  const auto is_upper_bound = [&](double bound) {
    double pivot = 1;
    for (std::size_t i = 0; i < diagonal.size() && pivot > 0; ++i)
      pivot = bound - diagonal[i] - off_diagonal[i] * off_diagonal[i] / pivot;
    return pivot > 0;
  };
  double low = 0;
  double high = std::ranges::max(diagonal) + 2 * std::ranges::max(off_diagonal);
  for (int halving = 0; halving < 64; ++halving) {
    const double middle = (low + high) / 2;
    (is_upper_bound(middle) ? high : low) = middle;
  }
  return low;
}

}  // namespace

double Topology::spectral_gap() const {
  std::vector<Edge> edges;
  Vector next(size_);
  for (int from = 0; from < size_; ++from) {
    next[from] = static_cast<double>(random_word(0, from) >> 11) / 0x1p53 - 0.5;
    for (int to = 0; to < size_; ++to) {
      if (weight(from, to) != 0) edges.push_back({from, to, weight(from, to)});
    }
  }
  Vector diagonal;
  Vector off_diagonal;
  Vector current(size_);
  double largest = 0;
  for (int iteration = 1; iteration <= 2 * size_; ++iteration) {
    const double length = std::sqrt(dot(next, next));
    if (iteration > 1 && length <= 1e-14 * std::max(1.0, diagonal[0])) break;
    const Vector previous = std::exchange(current, next);
    for (double& value : current) value /= length;
    next = multiply(edges, multiply(edges, current, false), true);
    diagonal.push_back(dot(next, current));
    off_diagonal.push_back(iteration == 1 ? 0 : length);
    for (int i = 0; i < size_; ++i)
      next[i] -= diagonal.back() * current[i] + off_diagonal.back() * previous[i];
    if (iteration % 64 != 0) continue;
    const double before = std::exchange(largest, largest_eigenvalue(diagonal, off_diagonal));
    if (largest - before <= 1e-14 * largest) break;
  }
  return 1 - std::sqrt(largest_eigenvalue(diagonal, off_diagonal));
}

}  // namespace thinwire
