// The norm of A = W - 11'/n is the root of the largest eigenvalue of A'A. Lanczos's iteration
// reduces that to a small tridiagonal matrix, and bisection finds it there.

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

Vector times(const std::vector<Edge>& edges, const Vector& x, bool transposed) {
  Vector y(x.size(), -std::accumulate(x.begin(), x.end(), 0.0) / std::ssize(x));
  for (const auto& [from, to, weight] : edges)
    y[transposed ? to : from] += weight * x[transposed ? from : to];
  return y;
}

// `beside[i]` joins entry i to the one before it.
double largest_eigenvalue(const Vector& diagonal, const Vector& beside) {
  const auto is_above_all = [&](double bound) {
    double pivot = 1;
    for (std::size_t i = 0; i < diagonal.size() && pivot > 0; ++i)
      pivot = bound - diagonal[i] - beside[i] * beside[i] / pivot;
    return pivot > 0;
  };
  double low = 0;
  double high = std::ranges::max(diagonal) + 2 * std::ranges::max(beside);
  for (int halving = 0; halving < 64; ++halving) {
    const double middle = (low + high) / 2;
    (is_above_all(middle) ? high : low) = middle;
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
  Vector beside;
  Vector current(size_);
  double largest = 0;
  for (int round = 1; round <= 2 * size_; ++round) {
    const double length = std::sqrt(dot(next, next));
    if (round > 1 && length <= 1e-14 * std::max(1.0, diagonal[0])) break;
    const Vector previous = std::exchange(current, next);
    for (double& value : current) value /= length;
    next = times(edges, times(edges, current, false), true);
    diagonal.push_back(dot(next, current));
    beside.push_back(round == 1 ? 0 : length);
    for (int i = 0; i < size_; ++i)
      next[i] -= diagonal.back() * current[i] + beside.back() * previous[i];
    if (round % 64 != 0) continue;
    const double before = std::exchange(largest, largest_eigenvalue(diagonal, beside));
    if (largest - before <= 1e-14 * largest) break;
  }
  return 1 - std::sqrt(largest_eigenvalue(diagonal, beside));
}

}  // namespace thinwire
