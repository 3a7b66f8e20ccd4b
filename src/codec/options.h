#pragma once

// Parses and writes the terms of a codec string. A term is `NAME:option=value,...`, and "int4+ef"
// has two of them.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace thinwire {

/// A parsed term. A getter that returns an optional returns nothing if the option is absent. Every
/// getter throws `std::invalid_argument` for an invalid value.
class Options {
 public:
  static std::string_view name_in(std::string_view term) { return term.substr(0, term.find(':')); }

  /// `term` must outlive this object. Throws `std::invalid_argument` for an option that is not in
  /// `known`, has no value, or is repeated.
  Options(std::string_view term, const std::vector<std::string>& known);

  /// A power of two from `least` to `most`.
  std::optional<std::size_t> power_of_two(std::string_view option, std::size_t least,
                                          std::size_t most) const;
  /// An integer that is at least `least`.
  std::optional<std::size_t> count(std::string_view option, long long least = 0) const;
  /// A finite number for which `is_valid` holds. `expected` describes the valid values for errors.
  std::optional<float> number(std::string_view option, std::string_view expected,
                              bool (*is_valid)(float)) const;
  /// One of `words`. The default is the first word.
  std::string one_of(std::string_view option, const std::vector<std::string>& words) const;
  /// Returns true if the value is `alternative`, and false if it is `default_word` or absent.
  bool either(std::string_view option, const char* default_word, const char* alternative) const;

 private:
  std::optional<std::string_view> find(std::string_view option) const;
  [[noreturn]] void reject_value(std::string_view option, std::string_view expected) const;

  std::map<std::string_view, std::string_view> values_;
};

/// Writes a term in canonical form, which leaves out options that have their default value.
class Term {
 public:
  explicit Term(std::string name) : text_(std::move(name)) {}

  /// Appends `option=value` if the value `differs` from the option's default.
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
