#pragma once

// Length-prefixed messages over a socket, used only while a job forms.

#include <utility>  // Before Asio, whose version 1.22 forgets to include it.

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>
#include <vector>

#include "transport/tcp/tls.h"

namespace thinwire::tcp {

/// A socket with its TLS session.
struct Stream : asio::ip::tcp::socket {
  using asio::ip::tcp::socket::basic_stream_socket;

  std::unique_ptr<Tls> tls;  ///< Null without a secret.
};

using Message = std::vector<std::byte>;

/// Writes a 32-bit length, and then the bytes. Throws `std::system_error` if the connection breaks.
asio::awaitable<void> write_message(Stream& stream, Message message);
/// Throws `DecodeError` for a message of more than `limit` bytes, and `std::system_error` if the
/// connection breaks.
asio::awaitable<Message> read_message(Stream& stream, std::size_t limit);
/// Sends a short final message, such as an error, on a best-effort basis. It does not wait for the
/// peer, and ignores socket errors.
void try_to_write(Stream& stream, const Message& message);

}  // namespace thinwire::tcp
