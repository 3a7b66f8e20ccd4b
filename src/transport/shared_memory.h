#pragma once

// The carrier between ranks of one host. Each rank makes its messages in an arena that the others
// have mapped, so a body is never copied on its way.
//
// An arena is an anonymous file, which nothing outlives, and no rank ever waits on another inside
// it. A killed rank therefore leaves nothing behind but slots that it was reading.

#include <vector>

#include "thinwire/transport/carrier.h"

namespace thinwire {

class Arena;

/// Null if the system has none to give.
std::shared_ptr<Arena> make_arena();
/// What another process of the same user needs in order to map it.
std::string address_of(const Arena& arena);

/// `addresses` has one for each rank, empty for those that are elsewhere. Returns null if none of
/// them can be mapped, as when ranks cannot see each other's processes.
std::unique_ptr<Carrier> make_shared_memory_carrier(std::shared_ptr<Arena> own,
                                                    const std::vector<std::string>& addresses);

}  // namespace thinwire
