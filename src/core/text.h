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
/// Text from outside, cut short and with its control characters replaced, for use in a message.
std::string printable(std::string_view text, std::size_t limit = 1000);

/// Says that `word` is no known `kind`, and which of `known` comes nearest.
std::string unknown_name(std::string_view kind, std::string_view word,
                         const std::vector<std::string>& known);

/// The value of an environment variable, if it is set and not empty.
std::optional<std::string> environment(const char* name);

}  // namespace thinwire
