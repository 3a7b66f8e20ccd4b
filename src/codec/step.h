#pragma once

// The one arithmetic step behind encoding, decoding and every collective.

#include <optional>
#include <span>

#include "thinwire/codec/codec.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

/// The bytes that `count` values of `dtype` take under `codec`.
std::size_t payload_size(const Codec& codec, DType dtype, std::size_t count);

/// Where a tensor's values are: in the tensor itself, or in the bytes of a codec.
struct Operand {
  /// The tensor's values from number `skip` on. The view must outlive the operand.
  static Operand dense(const TensorView& tensor, std::size_t skip = 0);
  /// `bytes` hold the values from number `noise.first` on.
  static Operand encoded(const Codec& codec, DType dtype, const std::byte* bytes, Noise noise);

  DType dtype = DType::kFloat32;
  const Format* lossy = nullptr;
  std::byte* bytes = nullptr;
  Noise noise;
  const TensorView* strided = nullptr;  ///< Instead of `bytes`, if the tensor is no plain array.
  std::size_t skip = 0;
};

/// A residual, indexed as the tensor is. The new one goes beside the old, so that nothing has
/// changed if the operation fails.
struct Feedback {
  const float* before = nullptr;  ///< Null stands for zeros.
  float* after = nullptr;
  float gain = 1;  ///< Applies to `before`, when the loss scale has changed since.
};

/// For values `first` to `first + count`, which start on a block boundary of every operand:
///
///     result  = (inputs[0] + inputs[1] + ...) / divisor + feedback.before
///     encoded = encode(result)
///     seen    = decode(encoded), or result if there is no `encoded`, rounded to `precision`
///     decoded = seen
///     feedback.after = result - seen
///
/// Sums run left to right, in fp32. If all operands are exact, fp64 and integers keep their type.
struct Step {
  std::size_t first = 0;
  std::size_t count = 0;
  std::span<const Operand> inputs;
  int divisor = 1;
  std::optional<Operand> encoded;
  std::optional<Operand> decoded;  ///< May be an input if that is alone, or if there is `encoded`.
  DType precision = DType::kFloat32;
  Feedback feedback;  ///< Only with `encoded`.
  bool check_finite = false;
};

/// Works through cache-sized tiles, on several threads if there are many. Returns false if
/// the new residual, or with `check_finite` what is `seen`, has a NaN or an infinity.
bool run(const Step& step);

}  // namespace thinwire
