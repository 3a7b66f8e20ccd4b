#pragma once

// How two ranks show each other that they hold the job's token. docs/formats.md has the messages.

#include <utility>  // Before Asio, whose version 1.22 forgets it.

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>
#include <optional>
#include <string>
#include <vector>

#include "transport/tcp/address.h"

namespace thinwire::tcp {

using Stream = asio::ip::tcp::socket;
using Message = std::vector<std::byte>;

/// A 32-bit length, then the bytes. A broken connection throws `std::system_error`.
asio::awaitable<void> write_message(Stream& stream, Message message);
asio::awaitable<Message> read_message(Stream& stream, std::size_t limit);

/// What the dialling rank says of itself.
struct Hello {
  int rank = 0;
  int size = 0;
  Address address;
  std::string card;
};

struct Credentials {
  std::string token;
  std::string token_file;  ///< On rank 0, if it made the token up.
  std::string job;         ///< Known after the rendezvous. Keeps apart jobs that have no token.
};

/// The listener's side. Returns nothing for a stranger.
asio::awaitable<std::optional<Hello>> challenge(Stream& stream, const Credentials& credentials);

/// The dialler's side. Returns whether the two share a token. If the listener is on `loopback` and
/// `credentials` have no token, they get the one in the listener's token file.
asio::awaitable<bool> answer(Stream& stream, Credentials& credentials, const Hello& hello,
                             bool loopback);

}  // namespace thinwire::tcp
