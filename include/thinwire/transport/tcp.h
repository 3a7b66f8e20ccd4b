#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Where the ranks of a job find each other.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// Where rank 0 listens while the job forms. If it is a loopback address, then so is every
  /// socket of the job, and the job always has a token. A public address needs a secret.
  std::string host = "127.0.0.1";
  std::uint16_t port = 0;
  /// Proves that a connection belongs to the job. On loopback, rank 0 makes one up if none is
  /// given, and shares it through a file that only its user can read.
  std::string token;
  /// Puts every connection under TLS. By default, THINWIRE_SECRET if that is set.
  std::optional<std::string> secret;
  /// "HOST" or "HOST:PORT" at which the others reach this rank. By default, its address on the
  /// route to `host`, and any free port.
  std::string address;
  /// The same on every rank. With "shm", those that share a host also share memory.
  std::string engine = "shm";
  /// The launcher's id for the job. A process with another id cannot join.
  std::string job;
  /// On rank 0: ranks from this one up join without the job's id, as dedicated servers do.
  int first_rank_without_job = kMaxGroupSize;

  /// On rank 0, told the port once it is open. Lets `port` be 0.
  std::function<void(std::uint16_t)> on_listening;
  /// Called about 20 times a second while waiting. What it throws ends the wait.
  std::function<void()> poll;

  /// From the variables of torchrun, mpirun or Slurm, and from THINWIRE_COORDINATOR,
  /// THINWIRE_TOKEN and THINWIRE_ADDRESS. With none of them set, a job of one.
  static Rendezvous from_environment();
};

/// The built-in engine: a TCP connection to every other rank. Returns once all of them are there.
Endpoint connect_tcp(const Rendezvous& rendezvous, Duration timeout);

}  // namespace thinwire
