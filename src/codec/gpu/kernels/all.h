#pragma once

// The device code of every `Kernel`. Each is an overload `run(arguments, shared)`, where `shared`
// is the thread block's shared memory. The code uses CUDA only through threads.h, so it also
// compiles as plain C++ for the emulator.
//
// The main kernel is the step kernel (step.h). Each thread block processes one tile of 4096 values,
// and each thread keeps 8 consecutive values in registers while it decodes and sums the inputs,
// adds the residual, encodes the result and stores the new residual. A format's blocks never cross
// a tile, so their statistics need only warp shuffles and shared memory. int.h, eden.h, signs.h and
// topk.h have the formats, and low_rank.h has PowerSGD's matrix products. All of them share their
// arithmetic with the CPU's scalar reference and add in the same order, so they give the same bits.

#include <type_traits>

#include "codec/gpu/kernels/low_rank.h"
#include "codec/gpu/kernels/step.h"

namespace thinwire::gpu {

struct ChecksumSharedMemory {
  std::uint64_t sums[Checksum::kThreads / kWarpSize];
};

THINWIRE_DEVICE void run(const Checksum& job, ChecksumSharedMemory& shared) {
  const std::uint64_t first = block_index() * Checksum::kBytes;
  add_checksum<Checksum::kThreads>(job.bytes, first, std::min(first + Checksum::kBytes, job.size),
                                   job.sum, shared.sums);
}

template <class T>
THINWIRE_DEVICE void copy_item(std::byte* to, std::byte* from) {
  at<T>(to) = at<T>(from);
}

THINWIRE_DEVICE void run(const Repack& job, NoSharedMemory& /*shared*/) {
  const std::uint64_t index = std::uint64_t{block_index()} * Repack::kThreads + thread_index();
  if (index >= job.count) return;
  std::int64_t offset = 0;
  auto quotient = static_cast<std::int64_t>(index);
  for (int dim = job.dimensions; dim-- > 0; quotient /= job.shape[dim])
    offset += quotient % job.shape[dim] * job.strides[dim];
  std::byte* const strided = job.strided + offset * job.item_size;
  std::byte* const packed = job.packed + index * job.item_size;
  std::byte* const to = job.to_packed ? packed : strided;
  std::byte* const from = job.to_packed ? strided : packed;
  const bool aligned = reinterpret_cast<std::uintptr_t>(job.strided) % job.item_size == 0;
  if (aligned && job.item_size == 4) return copy_item<std::uint32_t>(to, from);
  if (aligned && job.item_size == 2) return copy_item<std::uint16_t>(to, from);
  for (int i = 0; i < job.item_size; ++i) to[i] = from[i];
}

/// The layout of a kernel's shared memory.
template <class Arguments>
using SharedMemoryOf = std::conditional_t<
    std::is_base_of_v<StepBatch, Arguments>, StepSharedMemory,
    std::conditional_t<std::is_same_v<Arguments, Checksum>, ChecksumSharedMemory,
                       std::conditional_t<std::is_same_v<Arguments, Orthonormalize>,
                                          OrthonormalizeSharedMemory, NoSharedMemory>>>;

}  // namespace thinwire::gpu
