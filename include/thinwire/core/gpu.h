#pragma once

namespace thinwire {

/// Whether this build has the CUDA kernels. It says nothing of a driver or a device.
bool has_cuda();

}  // namespace thinwire
