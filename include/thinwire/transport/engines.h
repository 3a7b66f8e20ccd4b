#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// Whether this build has the engine "mpi".
bool has_mpi();

/// Equal for the processes that share a loopback interface. Host names say nothing of that.
std::string host_id();

/// What "auto" stands for in this process: "mpi" under an MPI launcher, if it was built, and
/// otherwise "shm".
std::string default_engine();

/// Joins the job that the environment describes. `engine` is "auto", "tcp", "shm" (shared memory
/// inside a host and TCP between hosts) or "mpi", which cannot keep a secret's promise. `poll` and
/// `secret` are as in `Rendezvous`.
Endpoint connect(std::string_view engine, Duration timeout, const std::function<void()>& poll = {},
                 const std::optional<std::string>& secret = {});

}  // namespace thinwire
