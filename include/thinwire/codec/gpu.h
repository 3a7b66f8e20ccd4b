#pragma once

// CUDA support: whether the build has it, and memory on a device.

#include <cstddef>
#include <memory>

namespace thinwire {

/// Returns whether this build has the CUDA kernels. Does not check for a driver or a device.
bool has_cuda();

/// Allocates `size` zeroed bytes on the CUDA device with index `device`, such as a receive buffer
/// for a `Carrier`. Any stream may use the memory. Keep the pointer until that use has ended.
/// @throws std::invalid_argument if this build has no CUDA support.
/// @throws Error if CUDA reports a failure.
std::shared_ptr<std::byte> allocate_on_device(std::size_t size, int device);

}  // namespace thinwire
