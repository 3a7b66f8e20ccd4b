// Replaces runtime.cu in a build without CUDA.

#include "codec/gpu/runtime.h"

namespace thinwire::gpu {

Runtime* cuda_runtime() { return nullptr; }

}  // namespace thinwire::gpu
