#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace thinwire::tcp {

struct Address {
  auto fields() { return std::tie(host, port); }

  std::string host;
  std::uint16_t port = 0;

  /// "HOST", "HOST:PORT" or "[IPV6]:PORT". `what` names the setting in the error.
  static Address parse(std::string_view text, std::string_view what, int lowest_port = 1);
  std::string text() const;
};

/// One address of one of this host's network interfaces.
struct Interface {
  std::string name;
  std::string address;
  bool outward = false;  ///< Up, and not a loopback device.
  bool running = false;  ///< Up, and with a carrier.
};
std::vector<Interface> interfaces();

/// By its spelling: a host name that merely resolves to loopback here may be reachable by others.
bool is_loopback(const std::string& host);

/// Throws `std::invalid_argument`, which names `what` it is, unless `text` is such a number.
int integer_in(std::string_view text, std::string_view what, int lowest, int highest);

}  // namespace thinwire::tcp
