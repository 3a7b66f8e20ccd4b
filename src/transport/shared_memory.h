#pragma once

// The shared-memory carrier, for ranks on one host. Each rank allocates its messages in an arena
// that the other ranks have mapped, so a payload is sent as a slot number, without a copy.
//
// An arena is an anonymous file (a memfd), which disappears with the last process that uses it, and
// it holds no locks. So a killed rank leaves nothing behind, except that the slots which it was
// reading stay in use.

#include <vector>

#include "thinwire/transport/carrier.h"

namespace thinwire {

class Arena;

/// Creates this rank's arena. Returns null if the system cannot provide one.
std::shared_ptr<Arena> make_arena();
/// Returns the text with which another process of the same user can map `arena`.
std::string address_of(const Arena& arena);

/// `addresses` holds each rank's `address_of`, or is empty at this rank and at ranks on other
/// hosts. Returns null if no arena can be mapped, as when the ranks cannot see each other's
/// processes.
std::unique_ptr<Carrier> make_shared_memory_carrier(std::shared_ptr<Arena> own,
                                                    const std::vector<std::string>& addresses);

}  // namespace thinwire
