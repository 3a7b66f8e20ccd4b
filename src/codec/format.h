#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "thinwire/core/tensor.h"

namespace thinwire {

namespace gpu {
struct Scheme;
}

/// Names the random numbers of a run of values. They depend on each value's place in its tensor,
/// so cutting the tensor up differently changes nothing.
struct Noise {
  std::uint64_t seed = 0;
  std::size_t first = 0;  ///< The number of the run's first value.
};

/// What decoding does with its output.
enum class Write : std::uint8_t {
  kSet,
  kAdd,
  kStream,  ///< As `kSet`, for output too large for the cache: worth bypassing it.
};

/// The two sides of a step of classic error feedback.
struct Residuals {
  const float* before;
  float gain;
  float* after;
  Write write;  ///< Of `after`. Never `kAdd`.
};

/// One way of turning fp32 values into bytes. It has no state, and codes each block on its own: the
/// bytes of a run that starts on a block boundary are a slice of the whole tensor's bytes.
///
/// A format that needs statistics before it can code anything simply has long blocks.
class Format {
 public:
  virtual ~Format() = default;

  /// The canonical string that selects this format, options included.
  virtual std::string name() const = 0;
  /// A power of two, except in what `for_whole` returns.
  virtual std::size_t block_length() const = 0;
  /// The bits of one value's code, without what a block adds.
  virtual double nominal_bits() const = 0;
  /// Whether it uses its `Noise`, so that the seed has to travel with the bytes.
  virtual bool randomized() const { return false; }
  /// The same format with blocks fitted to a tensor that is coded in one piece, or null if this one
  /// serves as it is.
  virtual std::shared_ptr<const Format> for_whole(const Shape& /*shape*/) const { return nullptr; }
  /// The format that does the same to values `factor` times as large, or null if this one does.
  virtual std::shared_ptr<const Format> scaled(float /*factor*/) const { return nullptr; }

  /// Tells the CUDA kernels what it is, or returns false if they do not know it.
  virtual bool describe(gpu::Scheme& /*scheme*/) const { return false; }

  virtual std::size_t encoded_size(std::size_t count) const = 0;
  virtual void encode(std::span<const float> values, Noise noise, std::byte* out) const = 0;
  /// Any `encoded_size(out.size())` bytes are safe to decode.
  virtual void decode(const std::byte* in, Noise noise, std::span<float> out,
                      Write write) const = 0;

  /// An optional shortcut: encodes `values + before * gain`, and leaves in `after` what that lost,
  /// with the bits that separate passes would give. If there is no such kernel, or `after` is not
  /// finite, it returns false and the caller takes the long way.
  virtual bool encode_fused(std::span<const float> /*values*/, const Residuals& /*residuals*/,
                            std::byte* /*out*/) const {
    return false;
  }
};

}  // namespace thinwire
