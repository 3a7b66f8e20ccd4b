#pragma once

// Each throws `std::invalid_argument`.

#include <string_view>

#include "thinwire/core/tensor.h"
#include "thinwire/gossip/topology.h"

namespace thinwire::gossip {

void check_size(int size);
/// `noun` is "rank" or "host".
void check_member(int member, int size, std::string_view noun = "rank");
/// They exist, are not `self`, and do not repeat.
void check_peers(const std::vector<int>& peers, int self, int size, std::string_view noun = "rank");
void check_weight(double weight);
/// Its keys are among the `neighbours`, which `relation` names, and its weights are finite.
void check_among(const Weights& weights, const std::vector<int>& neighbours,
                 std::string_view relation);
void check_floating(const TensorView& x);
/// The share of the full step that a round of difference coding takes.
void check_rate(std::optional<double> rate);

std::vector<int> ranks_in(const Weights& weights);
/// Each with weight 1.
Weights ones(const std::vector<int>& ranks);

}  // namespace thinwire::gossip
