#include "thinwire/codec/codec.h"

#include <algorithm>
#include <bit>
#include <map>
#include <stdexcept>

#include "codec/formats/formats.h"
#include "core/text.h"

namespace thinwire {
namespace {

using Options = std::map<std::string_view, std::string_view>;
using FormatPtr = std::shared_ptr<const Format>;

struct Registration {
  std::string name;
  std::vector<std::string> options;
  FormatPtr (*make)(const Options&);
};

template <int kBits>
FormatPtr int_format(const Options& options) {
  const auto given = options.find("block");
  if (given == options.end()) return make_int(kBits, kDefaultIntBlock);
  const auto block = static_cast<std::size_t>(parse_integer(given->second).value_or(0));
  if (!std::has_single_bit(block) || block < kMinIntBlock || block > Format::kMaxBlockLength) {
    throw std::invalid_argument(cat("block must be a power of two from ", kMinIntBlock, " to ",
                                    Format::kMaxBlockLength, ", not '", printable(given->second),
                                    "'"));
  }
  return make_int(kBits, block);
}

const std::vector<Registration>& registry() {
  static const std::vector<Registration> formats{
      {"none", {}, [](const Options&) { return FormatPtr(); }},
      {"fp16", {}, [](const Options&) { return make_fp16(/*clamp=*/true); }},
      {"bf16", {}, [](const Options&) { return make_bf16(); }},
      {"int8", {"block"}, int_format<8>},
      {"int4", {"block"}, int_format<4>},
      {"eden1", {}, [](const Options&) { return make_eden(1); }},
      {"eden2", {}, [](const Options&) { return make_eden(2); }},
      {"eden3", {}, [](const Options&) { return make_eden(3); }},
      {"eden4", {}, [](const Options&) { return make_eden(4); }},
      // The choice that is safe without knowing the link or the model.
      {"auto", {}, int_format<8>},
  };
  return formats;
}

// NAME[:option=value,...]
struct Term {
  explicit Term(std::string_view text) : name(text.substr(0, text.find(':'))) {
    if (name.size() < text.size()) settings = split(text.substr(name.size() + 1), ',');
  }

  Options options(const std::vector<std::string>& known) const {
    Options found;
    for (const std::string_view setting : settings) {
      const std::string_view option = setting.substr(0, setting.find('='));
      if (std::ranges::find(known, option) == known.end()) {
        throw std::invalid_argument(unknown_name(cat(name, " option"), option, known));
      }
      if (option == setting) throw std::invalid_argument(cat("write ", option, "=VALUE"));
      if (!found.emplace(option, setting.substr(option.size() + 1)).second) {
        throw std::invalid_argument(cat("the option ", option, " is given twice"));
      }
    }
    return found;
  }

  std::string_view name;
  std::vector<std::string_view> settings;
};

}  // namespace

Codec::Codec(std::string_view text) {
  const std::size_t plus = text.find('+');
  const Term base(text.substr(0, plus));
  const auto entry = std::ranges::find(registry(), base.name, &Registration::name);
  if (entry == registry().end()) {
    throw std::invalid_argument(unknown_name("codec", base.name, codec_names()));
  }
  format_ = entry->make(base.options(entry->options));
  if (plus == std::string_view::npos) return;

  const Term suffix(text.substr(plus + 1));
  if (suffix.name != "ef") {
    throw std::invalid_argument(unknown_name("codec suffix", suffix.name, {"ef"}));
  }
  suffix.options({});
  if (exact()) throw std::invalid_argument("'none' makes no error to feed back: leave out '+ef'");
  feedback_ = true;
}

std::string Codec::name() const {
  return exact() ? "none" : cat(format_->name(), feedback_ ? "+ef" : "");
}

std::vector<std::string> codec_names() {
  std::vector<std::string> names;
  for (const Registration& entry : registry()) names.push_back(entry.name);
  return names;
}

}  // namespace thinwire
