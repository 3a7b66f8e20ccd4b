#pragma once

// The arithmetic of a reducer.

#include "codec/step.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::p2p {

/// The weighted mean of one part, computed from the senders' encoded tensors.
class PartMean {
 public:
  /// One sender's encoded part, and the sender's weight.
  struct Term {
    Buffer bytes;
    double weight;
  };

  /// Throws `DecodeError` if the terms differ in dtype or shape, or their mean is non-finite.
  /// `terms` must outlive this object. `for_differences` keeps the mean in at least fp32.
  PartMean(const std::vector<Term>& terms, bool for_differences);

  /// Returns the encoded mean.
  Buffer encode(const Codec& codec, std::uint64_t seed);
  /// Returns the mean minus the term with the given index, encoded.
  Buffer difference(std::size_t term, const Codec& codec, std::uint64_t seed);

 private:
  TensorView allocate_scratch(DType dtype);
  TensorView sum(std::span<const Operand> inputs, int divisor, DType dtype);

  DType dtype_ = DType::kFloat32;
  Shape shape_;
  std::vector<Codec> codecs_;  ///< These own the formats that the operands point to.
  std::vector<Buffer> buffers_;
  std::vector<Operand> terms_;
  std::optional<TensorView> mean_;
};

}  // namespace thinwire::p2p
