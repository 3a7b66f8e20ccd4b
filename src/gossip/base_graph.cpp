// The Base-(k+1) graph, from Takezawa, Sato, Bao, Niwa and Yamada, "Beyond Exponential Graph"
// (NeurIPS 2023).

#include <algorithm>

#include "core/require.h"
#include "gossip/checks.h"

namespace thinwire::topology {
namespace {

// `size` ranks, `stride` apart, from rank `first` on.
struct Block {
  int at(int index) const { return first + index * stride; }
  Block part(int skipped, int count) const { return {at(skipped), count, stride}; }

  int first;
  int size;
  int stride = 1;
};

// Factors `number` into as few factors of at most `limit` as possible. Empty if there is no such
// factorisation.
std::vector<int> factors_of(int number, int limit) {
  std::optional<std::vector<int>> best;
  for (int factor = std::min(limit, number); factor >= 2; --factor) {
    if (number % factor != 0) continue;
    std::vector<int> rest = factors_of(number / factor, factor);
    if (rest.empty() && factor != number) continue;
    rest.push_back(factor);
    if (!best || rest.size() < best->size()) best = std::move(rest);
  }
  return best.value_or(std::vector<int>());
}

// Returns `number` with its prime factors up to `limit` divided out.
int rough_part(int number, int limit) {
  for (int factor = 2; factor <= limit; ++factor) {
    while (number % factor == 0) number /= factor;
  }
  return number;
}

// Collects the edges of each round. `radix` is the paper's k + 1.
class RoundBuilder {
 public:
  RoundBuilder(int size, int radix) : size_(size), radix_(radix) {}

  std::size_t count() const { return edges_.size(); }

  // Adds rounds, from round `start` on, after which all ranks of the block have the block's mean.
  // Returns the number of the next round.
  std::size_t average(Block block, std::size_t start) {
    if (rough_part(block.size, radix_) == 1) return average_by_digits(block, start);

    // One piece for each non-zero digit of the size in base `radix_`, the largest first.
    std::vector<std::pair<Block, int>> pieces;  // Each with the size of its sub-blocks.
    std::size_t end = start;
    for (int done = 0; done < block.size; done += pieces.back().first.size) {
      int unit = 1;
      while (unit * radix_ <= block.size - done) unit *= radix_;
      pieces.emplace_back(block.part(done, (block.size - done) / unit * unit), unit);
      end = std::max(end, average_by_digits(pieces.back().first, start));
    }
    std::size_t round = end;
    int done = 0;
    for (const auto& [piece, unit] : pieces) {
      const Block later = block.part(done + piece.size, block.size - done - piece.size);
      if (later.size == 0) break;
      for (int skipped = 0; skipped < piece.size; skipped += unit) {
        const Block sub = piece.part(skipped, unit);
        for (int i = 0; i < later.size; ++i)
          add_edge(round, later.at(i), sub.at(i), 1.0 * unit / (block.size - done));
        end = std::max(end, average_by_digits(sub, round + 1));
      }
      done += piece.size;
      ++round;
    }
    return end;
  }

  std::vector<Topology> matrices() const {
    std::vector<Topology> rounds;
    for (const auto& edges : edges_) {
      std::vector<double> weights(std::size_t{1} * size_ * size_);
      for (int rank = 0; rank < size_; ++rank) weights[rank * size_ + rank] = 1;
      for (const auto& [a, b, weight] : edges) {
        weights[a * size_ + b] = weights[b * size_ + a] = weight;
        weights[a * size_ + a] -= weight;
        weights[b * size_ + b] -= weight;
      }
      rounds.emplace_back(size_, std::move(weights));
    }
    return rounds;
  }

 private:
  struct Edge {
    int a;
    int b;
    double weight;
  };

  // The paper's k-peer hyper-hypercube: each round averages the ranks whose indices differ in one
  // mixed-radix digit. Returns the number of the next round.
  std::size_t average_by_digits(Block block, std::size_t round) {
    int unit = 1;
    for (const int factor : factors_of(block.size, radix_)) {
      for (int i = 0; i < block.size; ++i) {
        for (int ahead = 1; i / unit % factor + ahead < factor; ++ahead)
          add_edge(round, block.at(i), block.at(i + ahead * unit), 1.0 / factor);
      }
      unit *= factor;
      ++round;
    }
    return round;
  }

  void add_edge(std::size_t round, int a, int b, double weight) {
    if (edges_.size() <= round) edges_.resize(round + 1);
    edges_[round].push_back({a, b, weight});
  }

  int size_;
  int radix_;
  std::vector<std::vector<Edge>> edges_;
};

}  // namespace

std::vector<Topology> base(int size, int degree, bool simple) {
  gossip::check_size(size);
  require(degree >= 1, "the degree must be at least 1");
  if (size == 1) return {fully_connected(1)};
  const int radix = std::min(degree, size - 1) + 1;
  RoundBuilder ungrouped(size, radix);
  ungrouped.average({0, size}, 0);
  if (simple) return ungrouped.matrices();

  // The full form averages within groups and then across them, if that takes fewer rounds.
  RoundBuilder grouped(size, radix);
  const int group = rough_part(size, radix);
  for (int first = 0; first < size; first += group) grouped.average({first, group}, 0);
  const std::size_t rounds_within = grouped.count();
  for (int first = 0; first < group; ++first)
    grouped.average({first, size / group, group}, rounds_within);
  return (grouped.count() < ungrouped.count() ? grouped : ungrouped).matrices();
}

}  // namespace thinwire::topology
