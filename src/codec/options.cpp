#include "codec/options.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace thinwire {

Options::Options(std::string_view term, const std::vector<std::string>& known) {
  const std::string_view name = name_in(term);
  if (name == term) return;
  for (const std::string_view setting : split(term.substr(name.size() + 1), ',')) {
    const std::string_view option = setting.substr(0, setting.find('='));
    if (std::ranges::find(known, option) == known.end()) {
      throw std::invalid_argument(unknown_name(cat(name, " option"), option, known));
    }
    if (option == setting) throw std::invalid_argument(cat("write ", option, "=VALUE"));
    if (!values_.emplace(option, setting.substr(option.size() + 1)).second) {
      throw std::invalid_argument(cat("the option ", option, " is given twice"));
    }
  }
}

std::optional<std::size_t> Options::power_of_two(std::string_view option, std::size_t least,
                                                 std::size_t most) const {
  const auto text = find(option);
  if (!text) return std::nullopt;
  const auto value = static_cast<std::size_t>(parse_integer(*text).value_or(0));
  if (!std::has_single_bit(value) || value < least || value > most) {
    reject_value(option, cat("a power of two from ", least, " to ", most));
  }
  return value;
}

std::optional<std::size_t> Options::count(std::string_view option, long long least) const {
  const auto text = find(option);
  if (!text) return std::nullopt;
  const long long value = parse_integer(*text).value_or(-1);
  if (value < least) reject_value(option, cat("a whole number from ", least, " up"));
  return value;
}

std::optional<float> Options::number(std::string_view option, std::string_view expected,
                                     bool (*is_valid)(float)) const {
  const auto text = find(option);
  if (!text) return std::nullopt;
  float value = 0;
  const char* const last = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), last, value);
  if (error != std::errc() || end != last || !std::isfinite(value) || !is_valid(value)) {
    reject_value(option, expected);
  }
  return value + 0.0F;  // Turns -0 into 0, or one codec would have two names.
}

std::string Options::one_of(std::string_view option, const std::vector<std::string>& words) const {
  const std::string_view word = find(option).value_or(words.front());
  if (std::ranges::find(words, word) == words.end()) {
    throw std::invalid_argument(unknown_name(option, word, words));
  }
  return std::string(word);
}

bool Options::either(std::string_view option, const char* default_word,
                     const char* alternative) const {
  return one_of(option, {default_word, alternative}) == alternative;
}

std::optional<std::string_view> Options::find(std::string_view option) const {
  const auto found = values_.find(option);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

void Options::reject_value(std::string_view option, std::string_view expected) const {
  throw std::invalid_argument(
      cat(option, " must be ", expected, ", not '", printable(values_.at(option)), "'"));
}

}  // namespace thinwire
