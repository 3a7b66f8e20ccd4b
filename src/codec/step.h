#pragma once

// The one arithmetic step behind encoding, decoding and every collective.

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "codec/format.h"
#include "codec/lossless.h"
#include "thinwire/codec/codec.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

/// The count of values from which output is better written past the cache.
inline constexpr std::size_t kBeyondCache = std::size_t{4} << 20;

/// The bytes that `count` values of `dtype` take under `codec`, or if that varies, the most.
std::size_t payload_bound(const Codec& codec, DType dtype, std::size_t count);
/// The size of the payload with which `bytes` begin, if there is one that is safe to decode.
std::optional<std::size_t> measure_payload(const Codec& codec, DType dtype, std::size_t count,
                                           std::span<const std::byte> bytes);

/// Where a tensor's values are: in the tensor itself, or in the bytes of a codec.
struct Operand {
  /// The tensor's values from number `skip` on. The view must outlive the operand.
  static Operand dense(const TensorView& tensor, std::size_t skip = 0);
  /// `bytes` hold `count` values, from number `noise.first` on.
  static Operand encoded(const Codec& codec, DType dtype, std::size_t count, const std::byte* bytes,
                         Noise noise);

  /// Whether `address` is of use.
  bool addressable() const { return strided == nullptr && !packed; }
  /// Where the block that begins with value number `first` lies.
  std::byte* address(std::size_t first) const;
  const Format& format() const;

  DType dtype = DType::kFloat32;
  const Format* lossy = nullptr;
  std::byte* bytes = nullptr;
  Noise noise;
  bool seed_in_front = false;  ///< On a device: the seed is not in `noise`, but before `bytes`.
  const TensorView* strided = nullptr;  ///< Instead of `bytes`, if the tensor is no plain array.
  std::size_t skip = 0;
  std::optional<lossless::Payload> packed;
  double weight = 1;  ///< Of a floating-point input to a sum.
};

/// Drops the inputs of weight 0, and returns the step's divisor. Weights that make a plain mean
/// become 1, so that equal small integers come back exactly.
int simplify_weights(std::vector<Operand>& inputs);

/// A residual, indexed as the tensor is. The new one goes beside the old, so that nothing has
/// changed if the operation fails.
struct Feedback {
  std::optional<Operand> before;  ///< None stands for zeros.
  std::optional<Operand> after;
  float gain = 1;  ///< Applies to `before`, when the loss scale has changed since.
  float beta = 0;

  /// The same residuals, indexed from their value number `skip`.
  Feedback from(std::size_t skip) const;
};

enum class Combine : std::uint8_t { kSum, kMin, kMax };

/// For values `first` to `first + count`, which start on a block boundary of every operand:
///
///     result  = (the weighted sum of the inputs) / divisor + feedback.before
///     encoded = encode(result)
///     seen    = decode(encoded), or result if there is no `encoded`, rounded to `precision`
///     decoded = seen
///     feedback.after = beta * feedback.before + (1 - beta) * (result - seen)
///
/// Sums run left to right, in fp32. If all operands are exact, fp64 and integers keep their type.
/// A minimum or maximum takes the place of the sum, and is NaN if any input is.
struct Step {
  /// Whether the result is the only input, as it is.
  bool passes_through() const {
    return inputs.size() == 1 && divisor == 1 && inputs[0].weight == 1;
  }
  /// Whether all operands are exact values of the first input's dtype, and none is rounded or
  /// checked. Then the step need not go through fp32.
  bool keeps_dtype() const;

  std::size_t first = 0;
  std::size_t count = 0;
  std::span<const Operand> inputs;
  int divisor = 1;
  Combine combine = Combine::kSum;
  std::optional<Operand> encoded;
  std::optional<Operand> decoded;  ///< It may be one of the inputs.
  DType precision = DType::kFloat32;
  Feedback feedback;  ///< Only with `encoded`.
  bool check_finite = false;
  /// If set, gains the checksum of `encoded`, which is taken while its bytes are in the cache.
  std::atomic<std::uint64_t>* checksum = nullptr;
};

/// Works through tiles that fit the cache if the blocks do, on several threads if there are many.
/// Returns false if the new residual, or with `check_finite` what is `seen`, has a NaN or an
/// infinity.
bool run(const Step& step);

}  // namespace thinwire
