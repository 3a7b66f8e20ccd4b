#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace thinwire {

/// From a rank to its weight.
using Weights = std::map<int, double>;

/// Who talks to whom. Entry (i, j) is the weight of i's message to j, and there is an edge wherever
/// that is not zero. A rank's neighbours never include itself, and come in ascending order.
class Topology {
 public:
  /// `weights` is the matrix, row by row. They must be finite, and not negative.
  Topology(int size, std::vector<double> weights);

  int size() const { return size_; }
  const std::vector<double>& weights() const { return weights_; }
  double weight(int from, int to) const { return weights_[std::size_t{1} * from * size_ + to]; }

  std::vector<int> sources(int rank) const;
  std::vector<int> destinations(int rank) const;
  /// The rank's own weight, and its column or its row.
  std::pair<double, Weights> receive_weights(int rank) const;
  std::pair<double, Weights> send_weights(int rank) const;

  /// The same edges, on which each rank takes the plain mean of itself and its sources.
  Topology unweighted() const;
  /// Whether the number of sources plus that of destinations is the same at all ranks.
  bool is_regular() const;
  /// 1 - |W - 11'/n| in the spectral norm: the least share of their disagreement that a round takes
  /// from the ranks, if all rows and columns add up to 1.
  double spectral_gap() const;

  /// Entry by entry.
  bool operator==(const Topology&) const = default;

 private:
  int size_;
  std::vector<double> weights_;
};

/// In all of these, each row and each column adds up to 1.
namespace topology {

enum class RingStyle : std::uint8_t {
  kBoth,
  kLeft,   ///< Each rank sends to the one before it.
  kRight,  ///< To the one after it.
};

/// Each rank sends to those 1, `base`, `base`^2... places after it.
Topology exponential(int size, int base = 2);
/// The same in both directions, up to half way round.
Topology symmetric_exponential(int size, int base = 4);
Topology ring(int size, RingStyle style = RingStyle::kBoth);
/// A grid that does not wrap round, with Metropolis weights. By default it is as square as can be.
Topology mesh(int size, std::optional<std::pair<int, int>> rows_and_columns = {});
Topology star(int size, int center = 0);
Topology fully_connected(int size);

/// The Base-(k+1) graph of Takezawa et al. (2023): symmetric rounds, with at most `degree`
/// neighbours for any rank, after which all have the exact mean. The `simple` form may take more.
std::vector<Topology> base(int size, int degree = 1, bool simple = false);

}  // namespace topology
}  // namespace thinwire
