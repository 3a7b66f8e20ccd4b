#pragma once

// Load balancing: how much of a round's values each member reduces.

#include "swarm/matchmaker.h"

namespace thinwire::p2p {

/// Returns how many of `count` values each member reduces, such that the slowest member finishes as
/// early as possible. An unknown bandwidth counts as the mean of the known, positive bandwidths.
std::vector<std::size_t> balance_shares(std::size_t count,
                                        const std::vector<std::optional<double>>& bandwidths);

/// Returns the index of the member that reduces each part, given each part's number of values. The
/// parts are laid end to end, and a part that spans several shares goes to the largest overlap.
std::vector<std::size_t> assign_reducers(const std::vector<std::size_t>& counts,
                                         const RoundGroup& group);

}  // namespace thinwire::p2p
