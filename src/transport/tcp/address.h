#pragma once

// Network addresses as text, and this host's interfaces. This header does not need Asio.

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace thinwire::tcp {

/// A host name or IP address, and a port. Port 0 means that none was given.
struct Address {
  auto fields() { return std::tie(host, port); }

  std::string host;
  std::uint16_t port = 0;

  /// Parses "HOST", "HOST:PORT" or "[IPV6]:PORT". Otherwise throws `std::invalid_argument`, in
  /// whose message `what` names the setting.
  static Address parse(std::string_view text, std::string_view what, int lowest_port = 1);
  std::string text() const;
};

/// One address of one of this host's network interfaces.
struct Interface {
  std::string name;
  std::string address;
  bool external = false;  ///< Up, and not a loopback device.
  bool running = false;   ///< Up, and its link is connected (IFF_RUNNING).
};
/// Lists this host's IP addresses, except link-local IPv6 ones. Defined in interfaces.cpp.
std::vector<Interface> interfaces();

/// Whether `host` is spelt as a loopback address. Names are not resolved, because a name that
/// resolves to loopback here may still be reachable from other hosts.
bool is_loopback(const std::string& host);

/// Parses an integer from `lowest` to `highest`. Otherwise throws `std::invalid_argument`, in whose
/// message `what` names the setting.
int parse_integer_in_range(std::string_view text, std::string_view what, int lowest, int highest);

}  // namespace thinwire::tcp
