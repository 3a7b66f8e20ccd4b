#pragma once

// The built-in TCP engine, and the rendezvous by which its ranks find each other.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// How the ranks of a job find and authenticate each other.
struct Rendezvous {
  int rank = 0;  ///< This process's rank.
  int size = 1;  ///< The world size.
  /// The host on which rank 0 listens while the job forms. If this is a loopback address, then
  /// every socket of the job is on loopback, and the job always has a token or a secret. A public
  /// address needs a secret.
  std::string host = "127.0.0.1";
  /// Rank 0's port. On rank 0, the value 0 takes any free port (see `on_listening`).
  std::uint16_t port = 0;
  /// Proves that a connection belongs to the job. On loopback with no token and no secret, rank 0
  /// generates a token, and shares it through a file that only the same user can read.
  std::string token;
  /// Puts every connection under TLS. The default is THINWIRE_SECRET, if that is set.
  std::optional<std::string> secret;
  /// The "HOST" or "HOST:PORT" at which the other ranks reach this rank. The default is this rank's
  /// address on the route to `host`, with any free port.
  std::string address;
  /// The engine's name, which must be the same on every rank. With "shm", ranks on one host also
  /// share memory.
  std::string engine = "shm";
  /// The launcher's id for the job. A process with another id cannot join.
  std::string job;
  /// Used on rank 0. Ranks from this number up may join without the job's id, as dedicated
  /// parameter servers do.
  int first_rank_without_job = kMaxGroupSize;

  /// Called on rank 0 with its port, once that is open. This lets `port` be 0.
  std::function<void(std::uint16_t)> on_listening;
  /// Called about 20 times a second while this rank waits. An exception from it ends the wait.
  std::function<void()> poll;

  /// Reads the environment variables of torchrun, mpirun or Slurm, and THINWIRE_COORDINATOR,
  /// THINWIRE_TOKEN and THINWIRE_ADDRESS.
  ///
  /// @return The job's rendezvous. If no launcher's variables are set, the world size is 1.
  /// @throws std::invalid_argument If a variable is missing or invalid.
  static Rendezvous from_environment();
};

/// Opens a TCP connection to every other rank, and returns once all are connected.
///
/// @param rendezvous Where to meet the other ranks.
/// @param timeout How long to wait for all ranks to reach rank 0, and again for them to connect to
///     each other.
/// @return This rank's endpoint, from which to construct a `Group`.
/// @throws std::invalid_argument If the rank, the size, an address or the secret is invalid, or if
///     an address is public and there is no secret.
/// @throws TimeoutError If some rank does not reach rank 0 in time.
/// @throws PeerLostError If a rank dies meanwhile, or two ranks cannot reach each other.
/// @throws MismatchError If the ranks disagree on the size or the engine, or two claim one rank.
/// @throws Error If a port cannot be opened, or rank 0 has another token, secret or job id.
Endpoint connect_tcp(const Rendezvous& rendezvous, Duration timeout);

}  // namespace thinwire
