// Takes the place of engine.cpp in a build without MPI.

#include "thinwire/core/error.h"
#include "thinwire/transport/engines.h"
#include "transport/mpi/engine.h"

namespace thinwire {

bool has_mpi() { return false; }

Endpoint connect_mpi(Duration /*timeout*/, const std::function<void()>& /*poll*/) {
  throw std::invalid_argument(
      "this Thinwire was built without MPI. Install it (on Debian or Ubuntu: apt install "
      "libopenmpi-dev openmpi-bin) and then build Thinwire again, or use the engine 'auto'");
}

}  // namespace thinwire
