#include "thinwire/gossip/topology.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/require.h"
#include "core/text.h"
#include "gossip/checks.h"

namespace thinwire {
namespace {

template <class Weight>
Topology build(int size, Weight weight) {
  gossip::check_size(size);
  std::vector<double> weights;
  weights.reserve(std::size_t{1} * size * size);
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) weights.push_back(weight(from, to));
  }
  return {size, std::move(weights)};
}

// Each rank sends to itself and to the ranks at the given distances after it, with equal weights.
Topology circulant(int size, const std::vector<int>& distances) {
  gossip::check_size(size);
  std::set<int> offsets{0};
  for (const int distance : distances) offsets.insert((distance + size) % size);
  return build(size, [&](int from, int to) {
    return offsets.contains((to - from + size) % size) ? 1.0 / std::ssize(offsets) : 0;
  });
}

std::vector<int> powers_up_to(int limit, int base) {
  require(base >= 2, cat("the base must be at least 2, not ", base));
  std::vector<int> powers;
  for (std::int64_t power = 1; power <= limit; power *= base) powers.push_back(power);
  return powers;
}

// Splits a row or a column into the rank's own weight and its neighbours' non-zero weights.
template <class Weight>
std::pair<double, Weights> split_weights(int rank, int size, Weight weight) {
  gossip::check_index(rank, size);
  Weights others;
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && weight(peer) != 0) others[peer] = weight(peer);
  }
  return {weight(rank), others};
}

}  // namespace

Topology::Topology(int size, std::vector<double> weights)
    : size_(size), weights_(std::move(weights)) {
  gossip::check_size(size);
  require(std::ssize(weights_) == std::int64_t{size} * size, "a topology is a square matrix");
  const auto is_weight = [](double w) { return w >= 0 && std::isfinite(static_cast<float>(w)); };
  if (const auto at = std::ranges::find_if_not(weights_, is_weight) - weights_.begin();
      at != std::ssize(weights_)) {
    // A text file's byte-order mark can make its first number parse as NaN.
    const bool suspects_bom = at == 0 && std::isnan(weights_[0]);
    throw std::invalid_argument(
        cat("a topology's weights must be finite, and not negative: row ", at / size, ", column ",
            at % size, " is ", static_cast<float>(weights_[at]),
            suspects_bom ? ". Did its file begin with a byte-order mark?" : ""));
  }
  // Turns -0 into 0, so that equal weights hash equally.
  for (double& weight : weights_) weight += 0.0;
}

std::pair<double, Weights> Topology::receive_weights(int rank) const {
  return split_weights(rank, size_, [&](int peer) { return weight(peer, rank); });
}

std::pair<double, Weights> Topology::send_weights(int rank) const {
  return split_weights(rank, size_, [&](int peer) { return weight(rank, peer); });
}

std::vector<int> Topology::sources(int rank) const {
  return gossip::ranks_in(receive_weights(rank).second);
}

std::vector<int> Topology::destinations(int rank) const {
  return gossip::ranks_in(send_weights(rank).second);
}

Topology Topology::unweighted() const {
  std::vector<double> shares(size_);
  for (int rank = 0; rank < size_; ++rank) shares[rank] = 1.0 / (std::ssize(sources(rank)) + 1);
  return build(size_, [&](int from, int to) {
    return from == to || weight(from, to) != 0 ? shares[to] : 0;
  });
}

bool Topology::is_regular() const {
  std::set<std::size_t> degrees;
  for (int rank = 0; rank < size_; ++rank)
    degrees.insert(sources(rank).size() + destinations(rank).size());
  return degrees.size() == 1;
}

namespace topology {

Topology exponential(int size, int base) {
  gossip::check_size(size);
  return circulant(size, powers_up_to(size - 1, base));
}

Topology symmetric_exponential(int size, int base) {
  std::vector<int> distances;
  for (const int power : powers_up_to(size / 2, base))
    distances.insert(distances.end(), {power, -power});
  return circulant(size, distances);
}

Topology ring(int size, RingStyle style) {
  if (style == RingStyle::kBoth) return circulant(size, {1, -1});
  return circulant(size, {style == RingStyle::kLeft ? -1 : 1});
}

Topology mesh(int size, std::optional<std::pair<int, int>> rows_and_columns) {
  gossip::check_size(size);
  int default_rows = static_cast<int>(std::sqrt(size));
  while (size % default_rows != 0) --default_rows;
  const int rows = rows_and_columns ? rows_and_columns->first : default_rows;
  const int columns = rows_and_columns ? rows_and_columns->second : size / default_rows;
  require(rows >= 1 && std::int64_t{rows} * columns == size,
          cat("a grid of ", rows, " x ", columns, " does not have ", size, " ranks"));

  const auto degree = [&](int rank) {
    const int row = rank / columns;
    const int column = rank % columns;
    return (row > 0) + (row < rows - 1) + (column > 0) + (column < columns - 1);
  };
  const auto edge = [&](int a, int b) {
    const int distance = std::abs(a / columns - b / columns) + std::abs(a % columns - b % columns);
    return distance == 1 ? 1.0 / (1 + std::max(degree(a), degree(b))) : 0;
  };
  return build(size, [&](int from, int to) {
    if (from != to) return edge(from, to);
    double rest = 1;
    for (int peer = 0; peer < size; ++peer) rest -= edge(from, peer);
    return rest;
  });
}

Topology star(int size, int center) {
  gossip::check_size(size);
  gossip::check_index(center, size);
  return build(size, [&](int from, int to) {
    if (from == center || to == center) return 1.0 / size;
    return from == to ? 1 - 1.0 / size : 0;
  });
}

Topology fully_connected(int size) {
  return build(size, [size](int /*from*/, int /*to*/) { return 1.0 / size; });
}

}  // namespace topology
}  // namespace thinwire
