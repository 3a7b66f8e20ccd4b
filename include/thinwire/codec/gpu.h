#pragma once

#include <cstddef>
#include <memory>

namespace thinwire {

/// Whether this build has the CUDA kernels. It says nothing of a driver or a device.
bool has_cuda();

/// Zeros, such as for a carrier to receive into. Any stream may use them, and they must be kept
/// until that use has ended.
std::shared_ptr<std::byte> allocate_on_device(std::size_t size, int device);

}  // namespace thinwire
