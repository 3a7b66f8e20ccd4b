#pragma once

// `run(arguments, memory)` for each `Kernel`, where `memory` is shared by a thread block.

#include <type_traits>

#include "codec/gpu/kernels/low_rank.h"
#include "codec/gpu/kernels/step.h"

namespace thinwire::gpu {

struct ChecksumMemory {
  std::uint64_t sums[Checksum::kThreads / kWarp];
};

THINWIRE_DEVICE void run(const Checksum& job, ChecksumMemory& memory) {
  const std::uint64_t first = block_index() * Checksum::kBytes;
  add_checksum<Checksum::kThreads>(job.bytes, first, std::min(first + Checksum::kBytes, job.size),
                                   job.sum, memory.sums);
}

template <class T>
THINWIRE_DEVICE void copy_item(std::byte* to, std::byte* from) {
  at<T>(to) = at<T>(from);
}

THINWIRE_DEVICE void run(const Repack& job, NoMemory& /*memory*/) {
  const std::uint64_t number = std::uint64_t{block_index()} * Repack::kThreads + thread_index();
  if (number >= job.count) return;
  std::int64_t offset = 0;
  auto rest = static_cast<std::int64_t>(number);
  for (int axis = job.axes; axis-- > 0; rest /= job.shape[axis])
    offset += rest % job.shape[axis] * job.strides[axis];
  std::byte* const strided = job.strided + offset * job.item;
  std::byte* const packed = job.packed + number * job.item;
  std::byte* const to = job.to_packed ? packed : strided;
  std::byte* const from = job.to_packed ? strided : packed;
  const bool aligned = reinterpret_cast<std::uintptr_t>(job.strided) % job.item == 0;
  if (aligned && job.item == 4) return copy_item<std::uint32_t>(to, from);
  if (aligned && job.item == 2) return copy_item<std::uint16_t>(to, from);
  for (int i = 0; i < job.item; ++i) to[i] = from[i];
}

template <class Arguments>
using MemoryOf = std::conditional_t<
    std::is_base_of_v<Steps, Arguments>, StepMemory,
    std::conditional_t<
        std::is_same_v<Arguments, Checksum>, ChecksumMemory,
        std::conditional_t<std::is_same_v<Arguments, Orthonormalize>, BasisMemory, NoMemory>>>;

}  // namespace thinwire::gpu
