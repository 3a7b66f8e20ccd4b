#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "thinwire/core/future.h"

namespace thinwire {

/// The shortest text that reads back as `value`.
std::string to_text(float value);

/// Strings and numbers, one after the other.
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

template <class Range>
std::string join(const Range& items) {
  std::string text;
  for (const auto& item : items) text += cat(text.empty() ? "" : ", ", item);
  return text;
}

std::vector<std::string_view> split(std::string_view text, char separator);
std::optional<long long> parse_integer(std::string_view text);

/// Such as "2.5 s".
std::string describe(Duration duration);
/// "rank 1" or "ranks 1, 3".
std::string describe_ranks(const std::vector<int>& ranks);
/// The length of the UTF-8 character with which `text` begins, or 0 if there is none.
std::size_t character_length(std::string_view text);
/// Text from outside, cut short, and with escapes for controls and for bytes that are not UTF-8.
std::string printable(std::string_view text, std::size_t limit = 1000);
/// Without the byte-order mark and the blanks that a line of a file may have around it.
std::string_view trimmed(std::string_view text);
/// Refuses a NUL, at which the system would cut the path short and so take another file.
const std::string& checked_path(const std::string& path);

/// Says that `word` is no known `kind`, and which of `known` comes nearest.
std::string unknown_name(std::string_view kind, std::string_view word,
                         const std::vector<std::string>& known);

/// The value of an environment variable, trimmed, unless that leaves nothing.
std::optional<std::string> environment(const char* name);

}  // namespace thinwire
