#pragma once

#include <span>
#include <vector>

#include "thinwire/transport/tcp.h"

namespace thinwire::tcp {

struct Stream;

/// Connects to every other rank on the calling thread, and gives `endpoint` its event loop and
/// transport. Returns each rank's `card`, which has at most 400 bytes.
std::vector<std::string> connect_mesh(Endpoint& endpoint, const Rendezvous& rendezvous,
                                      const std::string& card, Duration timeout);

/// Gives `endpoint` a new event loop, and a transport that takes the sockets of `streams` over.
/// They are indexed by rank, and this rank's is closed.
void install(Endpoint& endpoint, std::span<Stream> streams);

}  // namespace thinwire::tcp
