#pragma once

// Chooses an engine (TCP, shared memory or MPI) and joins the job that a launcher started.

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Returns whether this build has the engine "mpi".
bool has_mpi();

/// Returns an id that is equal for the processes that share a loopback interface. The host name
/// would not do, because processes with one host name may be in different network namespaces.
std::string host_id();

/// Returns the engine that "auto" selects in this process: "mpi" under an MPI launcher if this
/// build has MPI, and otherwise "shm". Throws `std::invalid_argument` if the launcher's world size
/// is invalid.
std::string default_engine();

/// Joins the job that the environment describes (see `Rendezvous::from_environment`).
///
/// @param engine "auto", "tcp", "shm" (shared memory inside a host and TCP between hosts) or "mpi".
///     MPI does not encrypt, so with a secret "mpi" is refused and "auto" means "shm".
/// @param timeout How long to wait for the other ranks.
/// @param poll As in `Rendezvous`.
/// @param secret As in `Rendezvous`.
/// @return This rank's endpoint, from which to construct a `Group`.
/// @throws std::invalid_argument If the engine is unknown or unavailable, or if the secret or an
///     environment variable is invalid.
/// @throws Error If MPI fails, and in the cases that `connect_tcp` lists.
Endpoint connect(std::string_view engine, Duration timeout, const std::function<void()>& poll = {},
                 const std::optional<std::string>& secret = {});

}  // namespace thinwire
