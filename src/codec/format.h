#pragma once

// The interface that every block-wise compression format implements. The formats are in formats/.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "thinwire/core/tensor.h"

namespace thinwire {

class CustomCodec;

namespace gpu {
struct Scheme;
}

/// Identifies the random numbers for a run of values. Each number depends only on the seed and the
/// value's index in its tensor, so splitting the tensor differently does not change the result.
struct Noise {
  std::uint64_t seed = 0;
  std::size_t first = 0;  ///< The index of the run's first value in the tensor.
};

/// How decoding stores its output.
enum class Write : std::uint8_t {
  kSet,     ///< Overwrites the output.
  kAdd,     ///< Adds to the output.
  kStream,  ///< As `kSet`, with non-temporal stores, for output too large for the cache.
};

/// The old and the new residual of one step of classic error feedback, for `encode_fused`.
struct Residuals {
  const float* before;
  float gain;  ///< Multiplies `before`.
  float* after;
  Write write;  ///< How to store `after`. Never `kAdd`.
};

/// One way of turning fp32 values into bytes. A format has no state, and encodes each block
/// independently: the bytes of a run that starts on a block boundary are a slice of the whole
/// tensor's bytes.
///
/// A format that needs statistics of many values before it can encode simply has long blocks.
class Format {
 public:
  virtual ~Format() = default;

  /// The canonical string that selects this format, options included.
  virtual std::string name() const = 0;
  /// The values in a block. A power of two, except in a format that `for_whole` returns.
  virtual std::size_t block_length() const = 0;
  /// The bits per value, not counting a block's scales or codebook.
  virtual double nominal_bits() const = 0;
  /// Whether the format uses its `Noise`, so that the seed must be sent with the bytes.
  virtual bool randomized() const { return false; }
  /// The program's own codec that does the work, or null for a built-in format.
  virtual const CustomCodec* custom() const { return nullptr; }
  /// Returns the same format with blocks fitted to a tensor that is encoded in one piece, or null
  /// if no change is needed.
  virtual std::shared_ptr<const Format> for_whole(const Shape& /*shape*/) const { return nullptr; }
  /// Returns the equivalent format for values `factor` times as large, or null if no change is
  /// needed.
  virtual std::shared_ptr<const Format> scaled(float /*factor*/) const { return nullptr; }

  /// Fills in `scheme` for the CUDA kernels, or returns false if they do not support this format.
  virtual bool describe(gpu::Scheme& /*scheme*/) const { return false; }

  /// The bytes that `count` values take.
  virtual std::size_t encoded_size(std::size_t count) const = 0;
  /// Writes `encoded_size(values.size())` bytes to `out`.
  virtual void encode(std::span<const float> values, Noise noise, std::byte* out) const = 0;
  /// Reads `encoded_size(out.size())` bytes from `in`. Any bytes at all are safe to decode.
  virtual void decode(const std::byte* in, Noise noise, std::span<float> out,
                      Write write) const = 0;

  /// An optional fast path for error feedback. In one pass, encodes `values + before * gain` and
  /// stores the encoding error in `after`, with the same bits as separate passes would give.
  /// Returns false if there is no such kernel or `after` is not finite. The caller then runs the
  /// separate passes.
  virtual bool encode_fused(std::span<const float> /*values*/, const Residuals& /*residuals*/,
                            std::byte* /*out*/) const {
    return false;
  }
};

}  // namespace thinwire
