#pragma once

// Reads the environment variables that launchers set: torchrun, Open MPI, MPICH's Hydra and Slurm.
// launchers.cpp also defines `Rendezvous::from_environment` and `host_id`.

#include <optional>
#include <string>

namespace thinwire {

/// The world size, if an MPI launcher started this process directly. Empty if there is no MPI
/// launcher, or if it started another launcher, such as torchrun, which started this process.
std::optional<int> mpi_launch_size();

}  // namespace thinwire
