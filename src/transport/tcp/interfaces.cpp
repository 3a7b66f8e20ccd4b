#include "transport/tcp/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <asio/ip/network_v4.hpp>
#include <memory>
#include <set>

#include "core/text.h"
#include "thinwire/core/error.h"
#include "transport/tcp/address.h"

namespace thinwire::tcp {
namespace {

constexpr const char* kPrivateNetworks[] = {"0.0.0.0/8",      "10.0.0.0/8",     "100.64.0.0/10",
                                            "127.0.0.0/8",    "169.254.0.0/16", "172.16.0.0/12",
                                            "192.168.0.0/16", "198.18.0.0/15",  "240.0.0.0/4"};

}  // namespace

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    throw Error(
        cat("cannot list the network interfaces (", std::generic_category().message(errno), ")"));
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    char host[NI_MAXHOST];
    // `getnameinfo` fails for an entry that is not an IP address. A link-local IPv6 address, which
    // has a % and a scope, is of no use to a peer.
    if (entry->ifa_addr == nullptr ||
        ::getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), host, sizeof host, nullptr, 0,
                      NI_NUMERICHOST) != 0 ||
        std::string_view(host).find('%') != std::string_view::npos) {
      continue;
    }
    found.push_back({entry->ifa_name, host, (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP,
                     (entry->ifa_flags & IFF_RUNNING) != 0});
  }
  return found;
}

bool is_public(const asio::ip::address& address) {
  if (address.is_v4()) {
    return std::ranges::none_of(kPrivateNetworks, [&](const char* text) {
      const auto network = asio::ip::make_network_v4(text);
      return asio::ip::network_v4(address.to_v4(), network.prefix_length()).canonical() == network;
    });
  }
  const asio::ip::address_v6 v6 = address.to_v6();
  if (v6.is_v4_mapped()) return is_public(asio::ip::make_address_v4(asio::ip::v4_mapped, v6));
  const bool unique_local = (v6.to_bytes()[0] & 0xfe) == 0xfc;
  return !(unique_local || v6.is_loopback() || v6.is_unspecified() || v6.is_link_local() ||
           v6.is_site_local());
}

IpAddresses listening_addresses(const IpAddresses& advertised, bool allow_public) {
  std::set<asio::ip::address> own;
  for (const Interface& interface : interfaces())
    own.insert(asio::ip::make_address(interface.address));

  std::set<asio::ip::address> chosen;
  for (const asio::ip::address& address : advertised) {
    const bool link_local = address.is_v6() && address.to_v6().is_link_local();
    if (address.is_loopback() || link_local || own.contains(address)) chosen.insert(address);
  }
  if (std::ranges::all_of(chosen, &asio::ip::address::is_loopback)) {
    const bool v6 = !advertised.empty() && advertised.front().is_v6();
    for (const asio::ip::address& address : own) {
      if (address.is_v6() == v6 && (allow_public || !is_public(address))) chosen.insert(address);
    }
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace thinwire::tcp
