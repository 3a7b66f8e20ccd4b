#pragma once

// What the environment says of the job. `Rendezvous::from_environment` is defined here too.

#include <optional>
#include <string>

namespace thinwire {

/// The size of the job, if an MPI launcher started this very process, and not a launcher above it.
std::optional<int> mpi_launch_size();

}  // namespace thinwire
