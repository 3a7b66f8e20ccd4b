#include "gossip/checks.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/maps.h"
#include "core/require.h"
#include "core/text.h"
#include "thinwire/transport/transport.h"

namespace thinwire::gossip {

void check_size(int size) {
  require(size >= 1 && size <= kMaxGroupSize,
          cat("a topology has from 1 to ", kMaxGroupSize, " ranks, not ", size));
}

void check_index(int index, int size, std::string_view noun) {
  if (index < 0 || index >= size)
    throw std::invalid_argument(cat("there is no ", noun, " ", index, " among ", size));
}

void check_peers(const std::vector<int>& peers, int self, int size, std::string_view noun) {
  std::set<int> seen;
  for (const int peer : peers) {
    check_index(peer, size, noun);
    require(peer != self, cat(noun, " ", self, " cannot be its own neighbour"));
    require(seen.insert(peer).second, cat(noun, " ", peer, " is listed twice"));
  }
}

void check_weight(double weight) {
  require(std::isfinite(static_cast<float>(weight)), "a weight must be a finite number");
}

void check_among(const Weights& weights, const std::vector<int>& neighbours,
                 std::string_view relation) {
  for (const auto& [rank, weight] : weights) {
    check_weight(weight);
    if (std::ranges::binary_search(neighbours, rank)) continue;
    throw std::invalid_argument(cat("rank ", rank, " is not among this rank's ", relation,
                                    " in the topology, which are [", join(neighbours), "]"));
  }
}

void check_floating(const TensorView& x) {
  if (is_floating(x.dtype())) return;
  throw std::invalid_argument(
      cat("only floating-point values can be averaged, not ", dtype_name(x.dtype())));
}

void check_rate(std::optional<double> rate) {
  require(!rate || (*rate > 0 && *rate <= 1), "rate must be above 0, and at most 1");
}

std::vector<int> ranks_in(const Weights& weights) { return keys_of(weights); }

Weights ones(const std::vector<int>& ranks) {
  Weights weights;
  for (const int rank : ranks) weights[rank] = 1;
  return weights;
}

}  // namespace thinwire::gossip
