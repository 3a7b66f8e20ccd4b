#pragma once

#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {

/// Throws `std::invalid_argument`, which says `what` it is.
void check_name(std::string_view name, const char* what);
bool only_dials(const SwarmOptions& options);

}  // namespace thinwire::p2p
