#pragma once

// The `NAME:option=value,...` terms of a codec string, read and written.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace thinwire {

/// A parsed term. Each getter gives null for an option that is absent, and throws
/// `std::invalid_argument` for a value that does not fit.
class Options {
 public:
  static std::string_view name_in(std::string_view term) { return term.substr(0, term.find(':')); }

  /// `term` must outlive this.
  Options(std::string_view term, const std::vector<std::string>& known);

  std::optional<std::size_t> power_of_two(std::string_view option, std::size_t least,
                                          std::size_t most) const;
  std::optional<std::size_t> count(std::string_view option, long long least = 0) const;
  /// A finite number for which `fits` holds. `wanted` says that in words.
  std::optional<float> number(std::string_view option, std::string_view wanted,
                              bool (*fits)(float)) const;
  /// By default the first.
  std::string one_of(std::string_view option, const std::vector<std::string>& words) const;
  /// Whether the value is the word `on`, and not the default, `off`.
  bool either(std::string_view option, const char* off, const char* on) const;

 private:
  std::optional<std::string_view> find(std::string_view option) const;
  [[noreturn]] void refuse(std::string_view option, std::string_view wanted) const;

  std::map<std::string_view, std::string_view> values_;
};

/// Writes a canonical term, in which options that have their default are left out.
class Term {
 public:
  explicit Term(std::string name) : text_(std::move(name)) {}

  template <class Value>
  Term& with(std::string_view option, const Value& value, bool differs) {
    if (differs) text_ += cat(text_.find(':') == text_.npos ? ":" : ",", option, "=", value);
    return *this;
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace thinwire
