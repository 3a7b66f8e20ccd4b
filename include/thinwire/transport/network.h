#pragma once

// The transport of a swarm, whose peers connect and disconnect at any time.

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// A transport whose connections open and close at any time. The `peer` argument of each
/// `Transport` method is here a connection id. An incoming connection first shows as a frame with a
/// new id.
class Network : public Transport {
 public:
  /// The prefix of the reason given to `on_closed` when the two ends fail to authenticate each
  /// other.
  static constexpr std::string_view kRefused = "it has another secret or run name, or is no swarm";

  /// Starts to connect to `address` ("HOST:PORT"), and returns the connection's id. Frames may be
  /// sent at once. A failure is reported through `Receiver::on_closed`.
  virtual int dial(const std::string& address) = 0;
};

/// All that a peer needs to join a swarm: the swarm's counterpart of `Endpoint`.
struct Uplink {
  std::shared_ptr<EventLoop> loop;  ///< The event loop on which `network` runs.
  std::unique_ptr<Network> network;
  std::string address;     ///< Where the peer listens. Empty if it does not listen.
  std::uint64_t seed = 0;  ///< Seeds the peer's id and random choices. Must differ between peers.
};

/// The options of `open_tls_network`.
struct TlsNetworkOptions {
  /// The shared secret from which the TLS key is derived.
  std::string secret;
  /// A label that is mixed into the key. Peers can connect only if secret and purpose both match.
  std::string purpose;
  /// Where to listen: "HOST" or "HOST:PORT". With no port, or port 0, any free port is taken. If
  /// unset, the peer accepts no connections.
  std::optional<std::string> listen;
  /// Another peer's address. If `listen` means every interface, this peer advertises its own
  /// address on the route to that peer.
  std::string toward;
};

/// Opens a network of TCP connections under TLS 1.3, with an event loop on a new thread.
///
/// @return The network, its event loop, its listening address and a random seed.
/// @throws std::invalid_argument If `options.listen` or `options.toward` is malformed.
/// @throws Error If the address cannot be listened on, or OpenSSL has no TLS 1.3.
Uplink open_tls_network(const TlsNetworkOptions& options);

}  // namespace thinwire
