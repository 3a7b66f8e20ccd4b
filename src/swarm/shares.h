#pragma once

#include "swarm/lobby.h"

namespace thinwire::p2p {

/// How many of `count` values each member is to reduce, so that the slowest is done soonest. An
/// unknown bandwidth counts as the mean of the others.
std::vector<std::size_t> balance_shares(std::size_t count,
                                        const std::vector<std::optional<double>>& bandwidths);

/// For each part, of so many values, the member that is to reduce it. The parts lie end to end,
/// and one that straddles two shares goes to the larger side.
std::vector<std::size_t> owners_of(const std::vector<std::size_t>& counts, const Party& party);

}  // namespace thinwire::p2p
