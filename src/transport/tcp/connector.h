#pragma once

#include "transport/tcp/stream.h"  // Before any of Asio.

#include <cstdint>
#include <optional>
#include <string>

#include "transport/tcp/address.h"
#include "transport/tcp/interfaces.h"
#include "transport/tcp/parent_only.h"

namespace thinwire::tcp {

enum class Dialled : std::uint8_t { kConnected, kRefused, kUnreachable };

/// Opens the connections of a job that is forming: under TLS if the job has a secret, and otherwise
/// only to private addresses, since the data is then in the clear.
class Connector {
 public:
  /// `secret` is as in `Rendezvous`.
  explicit Connector(const std::optional<std::string>& secret);

  bool has_secret() const { return key_.has_value(); }

  /// Those of `addresses` that the job may use. Throws `std::invalid_argument` if it may use none.
  IpAddresses permitted(IpAddresses addresses) const;
  /// The permitted addresses of `host`, with IPv4 first. Empty if the lookup fails.
  asio::awaitable<IpAddresses> resolve(std::string host);
  /// Connects `stream` to the first of the host's addresses that accepts.
  asio::awaitable<Dialled> dial(Stream& stream, const Address& address);
  /// Sets up TLS and the socket's options. `dial` calls it, and a listener must.
  void prepare(Stream& stream, bool dialled) const;

  /// Why the latest attempt to reach a peer failed, for error messages.
  std::string last_error;

 private:
  std::optional<TlsKey> key_;
};

}  // namespace thinwire::tcp
