#pragma once

// String helpers for error messages, options and environment variables.

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "thinwire/core/future.h"

namespace thinwire {

/// Returns the shortest text that parses back to `value`.
std::string to_text(float value);

/// Concatenates strings and numbers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else if constexpr (std::is_same_v<Part, float>) {
      text += to_text(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

/// Joins the items with ", ".
template <class Range>
std::string join(const Range& items) {
  std::string text;
  for (const auto& item : items) text += cat(text.empty() ? "" : ", ", item);
  return text;
}

/// Splits at every `separator`, and keeps empty pieces.
std::vector<std::string_view> split(std::string_view text, char separator);
/// Returns nothing unless all of `text` is a decimal integer that fits.
std::optional<long long> parse_integer(std::string_view text);

/// Returns text such as "2.5 s".
std::string describe(Duration duration);
/// Returns text such as "rank 1" or "ranks 1, 3".
std::string describe_ranks(const std::vector<int>& ranks);
/// Returns the bytes in the first UTF-8 character of `text`, or 0 if there is no valid character.
std::size_t character_length(std::string_view text);
/// Makes untrusted text safe to print: truncates it to `limit` bytes, and escapes control
/// characters and invalid UTF-8.
std::string printable(std::string_view text, std::size_t limit = 1000);
/// Strips whitespace and byte-order marks from both ends, such as from a line of a file.
std::string_view trimmed(std::string_view text);
/// Returns `path`, or throws `std::invalid_argument` if it contains a NUL. The system would
/// truncate the path there, and so open a different file.
const std::string& checked_path(const std::string& path);

/// Returns an error message that says `word` is not a known `kind`, and suggests the nearest of the
/// `known` words.
std::string unknown_name(std::string_view kind, std::string_view word,
                         const std::vector<std::string>& known);

/// Returns the trimmed value of an environment variable, or nothing if it is unset or blank.
std::optional<std::string> environment(const char* name);

}  // namespace thinwire
