#include "transport/tcp/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <stdexcept>

#include "core/text.h"

namespace thinwire::tcp {

int parse_integer_in_range(std::string_view text, std::string_view what, int lowest, int highest) {
  const auto value = parse_integer(text);
  if (!value || *value < lowest || *value > highest) {
    throw std::invalid_argument(cat(what, " must be a whole number from ", lowest, " to ", highest,
                                    ", not '", printable(text), "'"));
  }
  return static_cast<int>(*value);
}

Address Address::parse(std::string_view text, std::string_view what, int lowest_port) {
  constexpr std::size_t kLongestHost = 255;
  Address address;
  text = trimmed(text);
  const std::size_t colon = text.rfind(':');
  if (std::ranges::count(text, ':') == 1 || text.find("]:") != std::string_view::npos) {
    address.port = parse_integer_in_range(text.substr(colon + 1), cat("the port in ", what),
                                          lowest_port, UINT16_MAX);
    text = text.substr(0, colon);
  }
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  const bool is_only_a_port = colon == std::string_view::npos && parse_integer(text);
  if (text.empty() || text.size() > kLongestHost || printable(text) != text || is_only_a_port) {
    throw std::invalid_argument(
        cat(what, " must be HOST or HOST:PORT, not '", printable(text), "'"));
  }
  address.host = text;
  return address;
}

std::string Address::text() const {
  return cat(host.find(':') == std::string::npos ? host : cat("[", host, "]"), ":", port);
}

bool is_loopback(const std::string& host) {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

}  // namespace thinwire::tcp
