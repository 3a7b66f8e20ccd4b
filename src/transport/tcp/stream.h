#pragma once

// Whole messages over a socket, while a job forms.

#include <utility>  // Before Asio, whose version 1.22 forgets it.

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>
#include <vector>

#include "transport/tcp/tls.h"

namespace thinwire::tcp {

struct Stream : asio::ip::tcp::socket {
  using asio::ip::tcp::socket::basic_stream_socket;

  std::unique_ptr<Tls> tls;  ///< Null without a secret.
};

using Message = std::vector<std::byte>;

/// A 32-bit length, then the bytes. A broken connection throws `std::system_error`.
asio::awaitable<void> write_message(Stream& stream, Message message);
asio::awaitable<Message> read_message(Stream& stream, std::size_t limit);
/// For a short last word: it neither waits nor fails.
void try_to_write(Stream& stream, const Message& message);

}  // namespace thinwire::tcp
