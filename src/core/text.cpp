#include "core/text.h"

#include <utf8.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace thinwire {
namespace {

// True for control characters, and for Unicode's line separators, direction marks and byte-order
// mark. The comparisons work because UTF-8 strings sort in the order of their code points.
bool is_control_character(std::string_view character) {
  const auto in_range = [&](std::string_view first, std::string_view last) {
    return first <= character && character <= last;
  };
  return character < " " || in_range("\x7f", "\xc2\x9f") ||
         in_range("\xe2\x80\xa8", "\xe2\x80\xae") || in_range("\xe2\x81\xa6", "\xe2\x81\xa9") ||
         character == "\ufeff";
}

// The Levenshtein distance, with `typed` converted to lower case.
std::size_t edit_distance(std::string_view typed, std::string_view name) {
  std::vector<std::size_t> row(name.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : typed) {
    const int lower = std::tolower(static_cast<unsigned char>(letter));
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (lower == name[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string to_text(float value) {
  char text[32];
  return {text, std::to_chars(std::begin(text), std::end(text), value).ptr};
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::optional<long long> parse_integer(std::string_view text) {
  long long value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string describe(Duration duration) {
  std::ostringstream text;
  text << std::chrono::duration<double>(duration).count() << " s";
  return text.str();
}

std::string describe_ranks(const std::vector<int>& ranks) {
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(ranks));
}

std::size_t character_length(std::string_view text) {
  constexpr std::size_t kMaxCharacterBytes = 4;
  if (text.empty() || utf8::find_invalid(text.substr(0, kMaxCharacterBytes)) == 0) return 0;
  const char* end = text.data();
  utf8::unchecked::next(end);
  return end - text.data();
}

std::string printable(std::string_view text, std::size_t limit) {
  std::string shown;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = character_length(text.substr(at));
    const std::string_view character = text.substr(at, std::max<std::size_t>(length, 1));
    at += character.size();
    if (at > limit) return shown + "...";
    if (length != 0 && !is_control_character(character)) {
      shown += character;
      continue;
    }
    constexpr std::string_view kDigits = "0123456789abcdef";
    for (const unsigned char byte : character)
      shown += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
  }
  return shown;
}

std::string_view trimmed(std::string_view text) {
  // The list includes invisible characters that editors, web pages and East Asian keyboards add.
  constexpr std::string_view kWhitespace[] = {" ",      "\t",     "\r",     "\n",
                                              "\u00a0", "\u200b", "\u3000", "\ufeff"};
  for (std::size_t previous_size = 0; std::exchange(previous_size, text.size()) != text.size();) {
    for (const std::string_view blank : kWhitespace) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

const std::string& checked_path(const std::string& path) {
  if (path.find('\0') != std::string::npos)
    throw std::invalid_argument(cat("a path cannot hold a NUL: ", printable(path)));
  return path;
}

std::string unknown_name(std::string_view kind, std::string_view word,
                         const std::vector<std::string>& known) {
  const std::string shown = printable(word, 64);
  const std::string message = cat("unknown ", kind, " '", shown, "'");
  if (known.empty()) return message + ": there are none";
  const auto nearest = std::ranges::min_element(
      known, {}, [&](const auto& name) { return edit_distance(shown, name); });
  return cat(message, ": did you mean '", *nearest, "'? (known: ", join(known), ")");
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = trimmed(value != nullptr ? value : "");
  return text.empty() ? std::nullopt : std::optional<std::string>(text);
}

}  // namespace thinwire
