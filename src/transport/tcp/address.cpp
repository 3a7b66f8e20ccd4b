#include "transport/tcp/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <stdexcept>

#include "core/text.h"
#include "thinwire/transport/tcp.h"

namespace thinwire {
namespace {

int integer_in(std::string_view text, std::string_view what, int lowest, int highest) {
  const auto value = parse_integer(text);
  if (!value || *value < lowest || *value > highest) {
    throw std::invalid_argument(cat(what, " must be a whole number from ", lowest, " to ", highest,
                                    ", not '", printable(text), "'"));
  }
  return static_cast<int>(*value);
}

std::string required(const char* name) {
  if (auto value = environment(name)) return *value;
  throw std::invalid_argument(
      cat(name, " is not set. A job needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, ",
          "which `thinwire run` and torchrun set for you"));
}

}  // namespace

namespace tcp {

Address Address::parse(std::string_view text, std::string_view what) {
  constexpr std::size_t kLongestHost = 255;
  Address address;
  const std::size_t colon = text.rfind(':');
  if (std::ranges::count(text, ':') == 1 || text.find("]:") != std::string_view::npos) {
    address.port = integer_in(text.substr(colon + 1), cat("the port in ", what), 1, UINT16_MAX);
    text = text.substr(0, colon);
  }
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  if (text.empty() || text.size() > kLongestHost) {
    throw std::invalid_argument(cat(what, " must be HOST or HOST:PORT"));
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

}  // namespace tcp

Rendezvous Rendezvous::from_environment() {
  Rendezvous rendezvous{.token = environment("THINWIRE_TOKEN").value_or(""),
                        .address = environment("THINWIRE_ADDRESS").value_or("")};
  if (!environment("RANK") && !environment("WORLD_SIZE")) return rendezvous;
  rendezvous.size = integer_in(required("WORLD_SIZE"), "WORLD_SIZE", 1, kMaxGroupSize);
  rendezvous.rank = integer_in(required("RANK"), "RANK", 0, rendezvous.size - 1);
  if (rendezvous.size == 1) return rendezvous;

  if (const auto coordinator = environment("THINWIRE_COORDINATOR")) {
    const auto address = tcp::Address::parse(*coordinator, "THINWIRE_COORDINATOR");
    if (address.port == 0) throw std::invalid_argument("THINWIRE_COORDINATOR must be HOST:PORT");
    rendezvous.host = address.host;
    rendezvous.port = address.port;
    return rendezvous;
  }
  const std::string host = required("MASTER_ADDR");
  if (environment("LOCAL_WORLD_SIZE") != environment("WORLD_SIZE")) rendezvous.host = host;
  rendezvous.port = integer_in(required("MASTER_PORT"), "MASTER_PORT", 1, UINT16_MAX);
  return rendezvous;
}

}  // namespace thinwire
