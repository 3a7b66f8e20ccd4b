#pragma once

// The payload of an encoded tensor, for a tensor on a device that `has_kernels`. Its bytes may lie
// on the host or on that device. Either is done with when a call returns, unless it lies on the
// device.

#include "codec/gpu/launcher.h"

namespace thinwire::gpu {

/// The device on which a tensor is coded, or -1 for the host.
int coder_of(const TensorView& x, const Codec& codec);
/// Whether the bytes of a tensor at `place` lie there too.
bool is_on_device(const std::byte* bytes, Place place);

/// Returns the checksum, and whether there was trouble with the new residual.
Report::Findings write_payload(const TensorView& x, const Codec& codec, std::uint64_t seed,
                               const Feedback& feedback, std::span<std::byte> payload);

/// Returns false, and writes nothing, unless the payload has this checksum.
bool read_payload(std::span<const std::byte> payload, std::uint64_t checksum, const Codec& codec,
                  DType dtype, std::uint64_t seed, const TensorView& out);

}  // namespace thinwire::gpu
