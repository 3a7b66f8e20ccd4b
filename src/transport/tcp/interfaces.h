#pragma once

// This host's addresses, and which of them a rank listens on.

#include <utility>  // Before Asio, whose version 1.22 forgets it.

#include <asio/ip/address.hpp>
#include <vector>

namespace thinwire::tcp {

using IpAddresses = std::vector<asio::ip::address>;

/// False for loopback, link-local and private ranges, which the internet does not route.
bool is_public(const asio::ip::address& address);

/// Where to listen so that the others reach this host at one of `advertised`: those of them that
/// this host has. If that is none but loopback, the others come through a forwarded port or by a
/// name that means loopback only here, and any address of this host may be the one in use.
IpAddresses listening_addresses(const IpAddresses& advertised, bool allow_public);

}  // namespace thinwire::tcp
