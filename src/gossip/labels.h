#pragma once

#include "gossip/exchange.h"

namespace thinwire::gossip {

/// What travels from one rank to another: a line for each tensor, after a newline.
using Contents = std::function<std::string(int from, int to)>;
/// Takes the weight that a peer has for this rank.
using OnWeight = std::function<void(int peer, double weight)>;

/// Adds the stages that check an exchange, if it asks for that, and trade its labels. All that
/// follows on `kNeighbours` waits for them.
void add_labels(Operation& operation, const PlanContext& context, const Exchange& exchange,
                const Contents& contents, const OnWeight& on_weight);
/// After those: each rank tells its sources what weight it gives them.
void add_returned_weights(Operation& operation, const Exchange& exchange,
                          const OnWeight& on_weight);

}  // namespace thinwire::gossip
