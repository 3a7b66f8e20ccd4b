#pragma once

// How two ranks show each other that they hold the job's token. docs/formats.md has the messages.

#include <optional>
#include <string>

#include "thinwire/transport/transport.h"
#include "transport/tcp/address.h"
#include "transport/tcp/stream.h"

namespace thinwire::tcp {

/// What the dialling rank says of itself.
struct Hello {
  auto fields() { return std::tie(rank, size, address, card); }

  int rank = 0;
  int size = 0;
  Address address;
  std::string card;
};

struct Credentials {
  std::string token;
  std::string token_file;  ///< On rank 0, if it made the token up.
  std::string job;         ///< The launcher's id, and after the rendezvous a random name.
  int first_rank_without_job = kMaxGroupSize;  ///< As in `Rendezvous`.
};

/// The listener's side. Returns nothing for a stranger.
asio::awaitable<std::optional<Hello>> challenge(Stream& stream, const Credentials& credentials);

/// The dialler's side. Returns whether the two share a token and a job. If the listener is on
/// `loopback` and `credentials` have no token, they get the one in the listener's token file.
asio::awaitable<bool> answer(Stream& stream, Credentials& credentials, const Hello& hello,
                             bool loopback);

}  // namespace thinwire::tcp
