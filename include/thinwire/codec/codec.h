#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire {

class Format;

/// The options of `+ef`. The defaults are classic error feedback, and the others are LoCo's.
struct FeedbackOptions {
  float beta = 0;           ///< The old residual's weight in a moving average with the new one.
  std::uint64_t reset = 0;  ///< The residual is dropped after this many calls. With 0, never.
  int bits = 32;            ///< It is kept as fp32, or with 8 as int8.

  bool operator==(const FeedbackOptions&) const = default;
};

/// The options of "lowrank", which sends a matrix as two thin factors.
struct LowRankOptions {
  std::size_t rank = 12;
  /// The length of the matrix's rows. With 0, the tensor's shape decides.
  std::size_t columns = 0;
  std::string factors = "fp32";  ///< Or "bf16", "int8" or "int4".
  bool warm_start = true;        ///< Whether each call begins from the last one's factor.
  std::uint64_t warmup = 0;      ///< So many calls of a stream are exact.

  bool quantized() const { return factors != "fp32"; }
};

/// A format, with or without error feedback. Immutable and cheap to copy.
class Codec {
 public:
  /// The exact codec, "none".
  Codec() = default;
  /// Parses `NAME[:option=value,...][+ef[:option=value,...]]`. A mistake throws
  /// `std::invalid_argument`, which suggests the nearest valid word.
  Codec(std::string_view text);  // NOLINT(google-explicit-constructor): a string is a codec
  Codec(const char* text) : Codec(std::string_view(text)) {}         // NOLINT(google-explicit-*)
  Codec(const std::string& text) : Codec(std::string_view(text)) {}  // NOLINT(google-explicit-*)

  /// The canonical string: equal codecs have equal names.
  std::string name() const;
  /// The same without its feedback: all that a receiver needs.
  std::string format_name() const;
  /// Null for the exact codecs, "none" and "lossless", which carry a tensor's own bytes. For
  /// "lowrank" it is that of the factors.
  const Format* format() const { return format_.get(); }
  bool exact() const { return format_ == nullptr; }
  /// Whether this is "lossless", the one codec whose size depends on the values.
  bool packed() const { return packed_; }
  /// Null unless this is "lowrank", the one codec that does not work block by block.
  const LowRankOptions* low_rank() const { return low_rank_.get(); }
  /// Only "auto" has one: the largest squared error that it may make, relative to the values'. It
  /// leaves the choice to whoever can measure the link, and until then is "int8" if that fits.
  std::optional<float> error_budget() const { return error_budget_; }
  bool randomized() const;
  const std::optional<FeedbackOptions>& feedback() const { return feedback_; }
  bool has_feedback() const { return feedback_.has_value(); }
  /// Whether one call's values affect the next call's result.
  bool remembers() const { return feedback_ || (low_rank_ && low_rank_->warm_start); }

  /// An estimate of encoded size over original size, which leaves out headers and scales. That of
  /// "lowrank" is for a square matrix, by default with 1024 columns.
  double ratio(DType dtype) const;

  /// The codec that applies to `dtype`: integers and booleans always travel as they are.
  Codec for_dtype(DType dtype) const;
  /// The codec that applies to a tensor that is coded in one piece, and not cut up for a group.
  Codec for_whole(DType dtype, const Shape& shape) const;
  /// The same codec, except that "lowrank" gets this many columns if it was given none.
  Codec with_columns(std::size_t columns) const;
  /// What "lowrank", with its columns known, comes to for `count` values: "none", unless the
  /// factors are more than `saving` times smaller than the matrix.
  Codec for_matrix(std::size_t count, std::size_t saving = 1) const;
  /// For a caller that makes up for the errors in a way of its own.
  Codec without_feedback() const;
  /// The codec that does the same to values that carry a loss scale.
  Codec scaled(float factor) const;

  friend bool operator==(const Codec& a, const Codec& b) { return a.name() == b.name(); }

 private:
  std::shared_ptr<const Format> format_;
  std::shared_ptr<const LowRankOptions> low_rank_;
  bool packed_ = false;
  bool implies_feedback_ = false;
  std::optional<FeedbackOptions> feedback_;
  std::optional<float> error_budget_;
};

/// Every NAME that a codec string may start with.
std::vector<std::string> codec_names();

}  // namespace thinwire
