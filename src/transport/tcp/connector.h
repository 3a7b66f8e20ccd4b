#pragma once

// Name resolution and outgoing connections for the rendezvous.

#include "transport/tcp/stream.h"  // Before any of Asio.

#include <cstdint>
#include <optional>
#include <string>

#include "transport/tcp/address.h"
#include "transport/tcp/close_on_fork.h"
#include "transport/tcp/interfaces.h"

namespace thinwire::tcp {

/// Puts IPv4 first, because a listener takes the IPv4 address of a name that has both kinds.
IpAddresses ipv4_first(const asio::ip::tcp::resolver::results_type& entries);

/// `kRefused` means that the host responded, but nothing listens on the port.
enum class DialResult : std::uint8_t { kConnected, kRefused, kUnreachable };

/// Opens the connections of a job that is forming. If the job has a secret, they use TLS. Otherwise
/// the data is unencrypted, so only private addresses are permitted.
class Connector {
 public:
  /// `secret` is as in `Rendezvous`.
  explicit Connector(const std::optional<std::string>& secret);

  bool has_secret() const { return key_.has_value(); }

  /// Returns the `addresses` that the job may use. Throws `std::invalid_argument` if there are
  /// some, and the job may use none of them.
  IpAddresses permitted(IpAddresses addresses) const;
  /// The permitted addresses of `host`, with IPv4 first. Empty if the lookup fails.
  asio::awaitable<IpAddresses> resolve(std::string host);
  /// Connects `stream` to the first of the host's addresses that accepts.
  asio::awaitable<DialResult> dial(Stream& stream, const Address& address);
  /// Sets up TLS and the socket's options. `dial` calls this itself, and a listener must call it on
  /// each accepted socket.
  void prepare(Stream& stream, bool is_client) const;

  /// Why the latest attempt to reach a peer failed, for error messages.
  std::string last_error;

 private:
  std::optional<TlsKey> key_;
};

}  // namespace thinwire::tcp
