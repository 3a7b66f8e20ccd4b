#pragma once

// Encodes and decodes the payload of a device tensor whose dtype and codec satisfy `has_kernels`.
// The payload may lie on the host or on the tensor's device. Work on host memory is complete when a
// call returns, but work on device memory may be only enqueued.

#include "codec/gpu/launcher.h"

namespace thinwire::gpu {

/// The device whose kernels encode and decode this tensor, or -1 if the host does.
int coding_device(const TensorView& x, const Codec& codec);
/// Whether `bytes`, the encoded form of a tensor at `place`, are in device memory.
bool is_on_device(const std::byte* bytes, Place place);

/// Encodes `x`. Returns the payload's checksum, and whether the new residual is non-finite.
StatusBuffer::KernelStatus write_payload(const TensorView& x, const Codec& codec,
                                         std::uint64_t seed, const Feedback& feedback,
                                         std::span<std::byte> payload);

/// Decodes into `out`. If the payload's checksum differs, it writes nothing and returns false.
bool read_payload(std::span<const std::byte> payload, std::uint64_t checksum, const Codec& codec,
                  DType dtype, std::uint64_t seed, const TensorView& out);

}  // namespace thinwire::gpu
