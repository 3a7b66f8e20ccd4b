#pragma once

// Checks of the options that a swarm's user passes.

#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {

/// Throws `std::invalid_argument` if `name` is too long. The message calls the name `what`.
void check_name(std::string_view name, const char* what);
/// Whether the options ask for a client or an observer, which accept no connections.
bool only_dials(const SwarmOptions& options);

}  // namespace thinwire::p2p
