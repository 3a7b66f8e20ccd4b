#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// A transport whose connections come and go. What `Transport` calls a peer is here the number of
/// a connection. One that another host has dialled shows first by a frame with a new number.
class Network : public Transport {
 public:
  /// How the reason begins when a connection closes because the ends do not trust each other.
  static constexpr std::string_view kRefused = "it has another secret or run name, or is no swarm";

  /// Frames may be sent at once. A failure shows as the connection's closing.
  virtual int dial(const std::string& address) = 0;
};

/// One peer's way into a swarm.
struct Uplink {
  std::shared_ptr<EventLoop> loop;
  std::unique_ptr<Network> network;
  std::string address;     ///< Empty if it does not listen.
  std::uint64_t seed = 0;  ///< Of the peer's name and choices. No two may have the same.
};

struct TlsNetworkOptions {
  std::string secret;
  /// Only those with the same secret and the same purpose can connect.
  std::string purpose;
  /// "HOST" or "HOST:PORT". With no port, or 0, it takes any that is free.
  std::optional<std::string> listen;
  /// If it listens on every interface, its address is the one on the route to this.
  std::string toward;
};

/// TCP under TLS 1.3, on a thread of its own.
Uplink open_tls_network(const TlsNetworkOptions& options);

}  // namespace thinwire
