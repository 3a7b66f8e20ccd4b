#pragma once

// Weighted graphs of ranks for gossip, and builders for the usual graphs.

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace thinwire {

/// Maps ranks to their weights.
using Weights = std::map<int, double>;

/// A weighted, directed graph of ranks, as a mixing matrix. Entry (i, j) is the weight of rank i's
/// message to rank j, and there is an edge wherever that weight is not zero.
///
/// A rank's neighbours never include the rank itself, and come in ascending order. Methods that
/// take a `rank` throw `std::invalid_argument` if it does not exist.
class Topology {
 public:
  /// `weights` is the `size` by `size` matrix, row by row.
  /// @throws std::invalid_argument if `size` is out of range or does not match `weights`, or if a
  ///   weight is negative or not finite.
  Topology(int size, std::vector<double> weights);

  int size() const { return size_; }
  /// Returns the matrix, row by row.
  const std::vector<double>& weights() const { return weights_; }
  /// Returns one entry. The ranks are not checked.
  double weight(int from, int to) const { return weights_[std::size_t{1} * from * size_ + to]; }

  /// Returns the ranks that send to `rank`.
  std::vector<int> sources(int rank) const;
  /// Returns the ranks to which `rank` sends.
  std::vector<int> destinations(int rank) const;
  /// Returns the rank's own weight, and the weights of its sources (its column).
  std::pair<double, Weights> receive_weights(int rank) const;
  /// Returns the rank's own weight, and the weights of its destinations (its row).
  std::pair<double, Weights> send_weights(int rank) const;

  /// Returns the same edges, weighted so that each rank takes the plain mean of itself and its
  /// sources.
  Topology unweighted() const;
  /// Whether the number of sources plus the number of destinations is the same for all ranks.
  bool is_regular() const;
  /// Returns 1 - ‖W - 11'/n‖, in the spectral norm. If all rows and columns add up to 1, each round
  /// reduces the ranks' distance from their mean by at least this fraction.
  double spectral_gap() const;

  /// Compares the matrices entry by entry.
  bool operator==(const Topology&) const = default;

 private:
  int size_;
  std::vector<double> weights_;
};

/// Builders of topologies of `size` ranks. In all of them, each row and each column adds up to 1.
/// They throw `std::invalid_argument` if an argument is out of range.
namespace topology {

/// The directions in which a ring sends.
enum class RingStyle : std::uint8_t {
  kBoth,   ///< Each rank sends to both adjacent ranks.
  kLeft,   ///< Each rank sends to the previous rank.
  kRight,  ///< Each rank sends to the next rank.
};

/// Each rank sends to the ranks 1, `base`, `base`^2... places after it. `base` must be at least 2.
Topology exponential(int size, int base = 2);
/// Like `exponential`, but in both directions, up to half way round the ring.
Topology symmetric_exponential(int size, int base = 4);
/// A ring, with equal weights.
Topology ring(int size, RingStyle style = RingStyle::kBoth);
/// A grid that does not wrap round, with Metropolis weights. The rows times the columns must equal
/// `size`. By default, the grid is as square as possible.
Topology mesh(int size, std::optional<std::pair<int, int>> rows_and_columns = {});
/// Every rank exchanges values with rank `center` only, with weight 1 / `size`.
Topology star(int size, int center = 0);
/// Every rank sends to every rank, so one round gives the exact mean.
Topology fully_connected(int size);

/// The Base-(k+1) graph of Takezawa et al. (2023).
/// @param size The number of ranks.
/// @param degree The most neighbours that any rank has in a round (the paper's k), at least 1.
/// @param simple Whether to build the paper's simple form, which may take more rounds.
/// @return Symmetric rounds, after which all ranks have the exact mean.
std::vector<Topology> base(int size, int degree = 1, bool simple = false);

}  // namespace topology
}  // namespace thinwire
