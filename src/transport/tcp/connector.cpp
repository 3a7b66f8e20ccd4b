#include "transport/tcp/connector.h"

#include <algorithm>
#include <asio/this_coro.hpp>
#include <asio/use_awaitable.hpp>
#include <stdexcept>

#include "core/text.h"
#include "thinwire/transport/secret.h"

namespace thinwire::tcp {

using asio::awaitable;
using asio::use_awaitable;

IpAddresses ipv4_first(const asio::ip::tcp::resolver::results_type& entries) {
  IpAddresses found;
  for (const auto& entry : entries) found.push_back(entry.endpoint().address());
  std::stable_partition(found.begin(), found.end(), [](const auto& at) { return at.is_v4(); });
  return found;
}

Connector::Connector(const std::optional<std::string>& secret) {
  if (const auto found = find_secret(secret)) key_.emplace(*found, "group");
}

IpAddresses Connector::permitted(IpAddresses addresses) const {
  if (key_ || addresses.empty()) return addresses;
  const asio::ip::address first = addresses.front();
  std::erase_if(addresses, is_public);
  if (!addresses.empty()) return addresses;
  throw std::invalid_argument(
      cat(first.to_string(),
          " is a public address, which a job may use only with a secret. Run "
          "`thinwire secret` once, and set THINWIRE_SECRET to its output on every host"));
}

awaitable<IpAddresses> Connector::resolve(std::string host) {
  std::error_code not_numeric;
  IpAddresses found(1, asio::ip::make_address(host, not_numeric));
  if (!not_numeric) co_return permitted(found);
  found.clear();
  const auto executor = co_await asio::this_coro::executor;
  try {
    asio::ip::tcp::resolver resolver(executor);
    const auto entries = co_await resolver.async_resolve(host, "", use_awaitable);
    found = ipv4_first(entries);
  } catch (const std::system_error& error) {
    last_error = cat("cannot look up '", host, "': ", error.code().message());
  }
  co_return permitted(found);
}

awaitable<DialResult> Connector::dial(Stream& stream, const Address& address) {
  DialResult failure = DialResult::kUnreachable;
  const IpAddresses hosts = co_await resolve(address.host);
  for (const asio::ip::address& host : hosts) {
    const asio::ip::tcp::endpoint candidate(host, address.port);
    stream = Stream(stream.get_executor(), candidate.protocol());
    try {
      prepare(stream, /*is_client=*/true);
      // Otherwise the local port that this socket happens to get could block a later listener.
      stream.set_option(asio::socket_base::reuse_address(true));
      co_await stream.async_connect(candidate, use_awaitable);
      // TCP lets a socket that dials an unused local port end up connected to itself.
      if (stream.local_endpoint() != candidate) co_return DialResult::kConnected;
    } catch (const std::system_error& error) {
      last_error = error.code().message();
      if (error.code() == asio::error::connection_refused) failure = DialResult::kRefused;
    }
  }
  co_return failure;
}

void Connector::prepare(Stream& stream, bool is_client) const {
  if (key_) stream.tls = std::make_unique<Tls>(*key_, is_client);
  set_close_on_exec(stream.native_handle());
  stream.set_option(asio::ip::tcp::no_delay(true));
}

}  // namespace thinwire::tcp
