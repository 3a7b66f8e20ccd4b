#pragma once

// This host's addresses, and which of them a rank listens on.

#include <utility>  // Before Asio, whose version 1.22 forgets to include it.

#include <asio/ip/address.hpp>
#include <vector>

namespace thinwire::tcp {

using IpAddresses = std::vector<asio::ip::address>;

/// False for loopback, link-local and private ranges, which the internet does not route.
bool is_public(const asio::ip::address& address);

/// Returns the addresses to listen on so that other ranks reach this host at one of `advertised`.
///
/// Normally these are the advertised addresses that this host has. If it has none of them apart
/// from loopback, the other ranks come through a forwarded port, or by a name that means loopback
/// only here. The result then includes every address of this host in the same family, though public
/// addresses only with `allow_public`.
IpAddresses listening_addresses(const IpAddresses& advertised, bool allow_public);

}  // namespace thinwire::tcp
