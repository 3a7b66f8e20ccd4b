#pragma once

#include <functional>

#include "thinwire/transport/transport.h"

namespace thinwire {

/// The ranks of MPI_COMM_WORLD. The build picks the real thing, or a stand-in that says how to get
/// it.
Endpoint connect_mpi(Duration timeout, const std::function<void()>& poll);

}  // namespace thinwire
