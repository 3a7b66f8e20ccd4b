#pragma once

#include "codec/step.h"
#include "thinwire/transport/buffer.h"

namespace thinwire::p2p {

/// The weighted mean of one part, from its senders' encoded tensors.
class PartMean {
 public:
  struct Term {
    Buffer bytes;
    double weight;
  };

  /// Throws `DecodeError` if the terms do not match, or their mean is not finite. The terms must
  /// outlive it.
  PartMean(const std::vector<Term>& terms, bool for_differences);

  Buffer encode(const Codec& codec, std::uint64_t seed);
  /// The mean less one of the terms.
  Buffer difference(std::size_t term, const Codec& codec, std::uint64_t seed);

 private:
  TensorView scratch(DType dtype);
  TensorView sum(std::span<const Operand> inputs, int divisor, DType dtype);

  DType dtype_ = DType::kFloat32;
  Shape shape_;
  std::vector<Codec> codecs_;  // Which own the operands' formats.
  std::vector<Buffer> memory_;
  std::vector<Operand> terms_;
  std::optional<TensorView> mean_;
};

}  // namespace thinwire::p2p
