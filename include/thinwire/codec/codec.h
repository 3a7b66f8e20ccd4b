#pragma once

// `Codec`, the parsed form of a codec string such as "int4:block=64+ef". docs/codecs.md lists the
// codecs and their options.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire {

class CustomCodec;
class Format;

/// The options of `+ef`. The defaults give classic error feedback. Other values give LoCo, which
/// smooths, resets and quantizes the residual.
struct FeedbackOptions {
  float beta = 0;  ///< The old residual's weight in a moving average with the new error.
  /// The residual is dropped after this many calls. 0 means never.
  std::uint64_t reset = 0;
  int bits = 32;  ///< The residual's precision: 32 for fp32, 16 for bf16, or 8 for int8.

  bool operator==(const FeedbackOptions&) const = default;
};

/// The options of "lowrank", which sends a matrix as two thin factors, as PowerSGD does.
struct LowRankOptions {
  std::size_t rank = 12;  ///< The rank of the approximation.
  /// The number of columns in the matrix. With 0, the tensor's shape decides.
  std::size_t columns = 0;
  /// The factors' precision: "fp32", "bf16", "int8" or "int4".
  std::string factors = "fp32";
  bool warm_start = true;  ///< Whether each call starts from the previous call's factor.
  /// The number of initial calls of a stream that are sent exactly.
  std::uint64_t warmup = 0;

  /// Returns whether the factors are sent with less precision than fp32.
  bool quantized() const { return factors != "fp32"; }
};

/// A compression format, with or without error feedback. Immutable and cheap to copy.
class Codec {
 public:
  /// Creates the exact codec, "none".
  Codec() = default;
  /// Parses `NAME[:option=value,...][+ef[:option=value,...]]`.
  /// @throws std::invalid_argument for an unknown name or option, with the nearest valid word in
  ///   the message, and for an invalid value or combination.
  Codec(std::string_view text);  // NOLINT(google-explicit-constructor): a string is a codec
  Codec(const char* text) : Codec(std::string_view(text)) {}         // NOLINT(google-explicit-*)
  Codec(const std::string& text) : Codec(std::string_view(text)) {}  // NOLINT(google-explicit-*)

  /// Returns the canonical codec string. Equal codecs have equal names.
  std::string name() const;
  /// Returns the canonical string without the sender's own options, such as error feedback. This is
  /// all that a receiver needs in order to decode.
  std::string format_name() const;
  /// Returns the format, or null for the exact codecs, "none" and "lossless", which carry a
  /// tensor's own bytes. For "lowrank", returns the format of the factors.
  const Format* format() const { return format_.get(); }
  /// Returns the registered codec that this one uses, or null for a built-in codec.
  const CustomCodec* custom() const;
  /// Returns whether decoding gives back exactly the original bits.
  bool exact() const { return format_ == nullptr; }
  /// Returns whether this is "lossless", the only codec whose encoded size depends on the values.
  bool packed() const { return packed_; }
  /// Returns the options of "lowrank", or null for any other codec. "lowrank" is the only codec
  /// that does not work block by block.
  const LowRankOptions* low_rank() const { return low_rank_.get(); }
  /// Returns the largest squared error that "auto" may make, relative to the values' sum of
  /// squares, or nothing for any other codec. "auto" leaves the choice of format to a caller that
  /// can measure the link. Elsewhere it acts as "int8" if that fits the budget, and otherwise as
  /// "none".
  std::optional<float> error_budget() const { return error_budget_; }
  /// Returns whether this is "auto" without an `error` option. Its `error_budget` is then only a
  /// ceiling, and the caller lowers it to what the training run can bear.
  bool adaptive() const { return adaptive_; }
  /// Returns whether encoding uses random numbers, and so depends on a seed.
  bool randomized() const;
  /// Returns the options of error feedback, or nothing if the codec has none.
  const std::optional<FeedbackOptions>& feedback() const { return feedback_; }
  /// Returns whether the codec keeps a residual between calls.
  bool has_feedback() const { return feedback_.has_value(); }
  /// Returns whether one call's values affect the next call's result.
  bool remembers() const { return feedback_ || (low_rank_ && low_rank_->warm_start); }

  /// Estimates the encoded size divided by the original size, for values of `dtype`. The estimate
  /// leaves out headers and scales. For "lowrank" it assumes a square matrix, by default with 1024
  /// columns.
  double ratio(DType dtype) const;

  /// Returns the codec that is actually used for `dtype`. That is "none" for integers and booleans,
  /// and also for float64 under "lossless".
  Codec for_dtype(DType dtype) const;
  /// Returns the codec that is actually used for a tensor that is encoded in one piece, and not
  /// split into chunks for a collective. Block lengths and columns are fitted to `shape`.
  /// @throws std::invalid_argument under "lowrank", if the values do not make whole rows.
  Codec for_whole(DType dtype, const Shape& shape) const;
  /// Returns the same codec, except that a "lowrank" without a `columns` option gets `columns`.
  Codec with_columns(std::size_t columns) const;
  /// Decides whether "lowrank" is worth using. Any other codec is returned unchanged.
  /// @param count The number of values in the matrix. The codec's columns must be set already.
  /// @param saving The factors must be more than this many times smaller than the matrix.
  /// @return This codec if the factors are small enough, and otherwise "none".
  /// @throws std::invalid_argument if `count` values do not make whole rows.
  Codec for_matrix(std::size_t count, std::size_t saving = 1) const;
  /// Returns the same codec without error feedback, for a caller that corrects the errors itself.
  Codec without_feedback() const;
  /// Returns the equivalent codec for values that were multiplied by the loss scale `factor`. Only
  /// a codec with a fixed threshold changes.
  /// @throws std::invalid_argument unless `factor` is positive and finite.
  Codec scaled(float factor) const;

  /// Two codecs are equal if their canonical names are.
  friend bool operator==(const Codec& a, const Codec& b) { return a.name() == b.name(); }

 private:
  std::shared_ptr<const Format> format_;
  std::shared_ptr<const LowRankOptions> low_rank_;
  bool packed_ = false;
  bool adaptive_ = false;
  bool implies_feedback_ = false;  ///< Whether error feedback is on even without `+ef`.
  std::optional<FeedbackOptions> feedback_;
  std::optional<float> error_budget_;
};

/// Returns every NAME that a codec string may start with. Registered names come last.
std::vector<std::string> codec_names();

}  // namespace thinwire
