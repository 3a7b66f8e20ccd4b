#pragma once

// Argument checks for gossip, and two helpers for `Weights`. Each check throws
// `std::invalid_argument`.

#include <string_view>

#include "thinwire/core/tensor.h"
#include "thinwire/gossip/topology.h"

namespace thinwire::gossip {

/// Checks the size of a topology.
void check_size(int size);
/// Checks that `index` is from 0 to `size - 1`. `noun` is "rank" or "host", for the message.
void check_index(int index, int size, std::string_view noun = "rank");
/// Checks that the peers exist, are not `self`, and do not repeat.
void check_peers(const std::vector<int>& peers, int self, int size, std::string_view noun = "rank");
/// Checks that the weight is finite in fp32.
void check_weight(double weight);
/// Checks that the weights are finite, and that their ranks are among the sorted `neighbours`.
/// `relation` names the neighbours in the message.
void check_among(const Weights& weights, const std::vector<int>& neighbours,
                 std::string_view relation);
void check_floating(const TensorView& x);
/// Checks that CHOCO's step size, if given, is above 0 and at most 1.
void check_rate(std::optional<double> rate);

std::vector<int> ranks_in(const Weights& weights);
/// Gives each rank the weight 1.
Weights ones(const std::vector<int>& ranks);

}  // namespace thinwire::gossip
