#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "thinwire/codec/format.h"
#include "thinwire/core/dtype.h"

namespace thinwire {

/// A format, with or without error feedback. Immutable and cheap to copy.
class Codec {
 public:
  /// The exact codec, "none".
  Codec() = default;
  /// Parses `NAME[:option=value,...][+ef]`. A mistake throws `std::invalid_argument`, which
  /// suggests the nearest valid word.
  Codec(std::string_view text);  // NOLINT(google-explicit-constructor): a string is a codec
  Codec(const char* text) : Codec(std::string_view(text)) {}         // NOLINT(google-explicit-*)
  Codec(const std::string& text) : Codec(std::string_view(text)) {}  // NOLINT(google-explicit-*)

  /// The canonical string: equal codecs have equal names.
  std::string name() const;
  /// Null for the exact codec, which sends a tensor's own bytes.
  const Format* format() const { return format_.get(); }
  bool exact() const { return format_ == nullptr; }
  bool randomized() const { return !exact() && format_->randomized(); }
  bool has_feedback() const { return feedback_; }

  /// The codec that applies to `dtype`: integers and booleans always travel exact.
  Codec for_dtype(DType dtype) const { return is_floating(dtype) ? *this : Codec(); }

  friend bool operator==(const Codec& a, const Codec& b) { return a.name() == b.name(); }

 private:
  std::shared_ptr<const Format> format_;
  bool feedback_ = false;
};

/// Every NAME that a codec string may start with.
std::vector<std::string> codec_names();

}  // namespace thinwire
