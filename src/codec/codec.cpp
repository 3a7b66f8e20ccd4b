// Parses codec strings and writes their canonical names. `registry` lists the built-in codecs.

#include "thinwire/codec/codec.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "codec/formats/custom.h"
#include "codec/formats/formats.h"
#include "codec/lossless.h"
#include "codec/options.h"
#include "core/require.h"

namespace thinwire {
namespace {

// How a format's residual behaves under error feedback.
enum class ResidualKind : std::uint8_t {
  kSmall,        // The residual stays smaller than one call's values.
  kAccumulates,  // Some values accumulate in the residual over many calls.
  kImplied,      // As `kAccumulates`, and feedback is on without `+ef`.
};

// A codec's name, the options that it accepts, and the function that makes its format.
struct Registration {
  std::string name;
  std::vector<std::string> options;
  FormatPtr (*make)(const Options&);
  ResidualKind residual = ResidualKind::kSmall;
};

LowRankOptions parse_low_rank(const Options& options) {
  const LowRankOptions defaults;
  return {.rank = options.count("rank", 1).value_or(defaults.rank),
          .columns = options.count("columns", 1).value_or(defaults.columns),
          .factors = options.one_of("factors", {"fp32", "bf16", "int8", "int4"}),
          .warm_start = !options.either("warm_start", "on", "off"),
          .warmup = options.count("warmup").value_or(defaults.warmup)};
}

// Returns the format in which "lowrank" sends its factors.
FormatPtr make_factor_format(const Options& options) {
  const std::string name = parse_low_rank(options).factors;
  if (name == "fp32") return {FormatPtr(), &storage_format(DType::kFloat32)};
  return name == "bf16" ? make_bf16() : make_int(name == "int8" ? 8 : 4, Options(name, {}));
}

// Writes only those options of "lowrank" that a receiver needs.
Term low_rank_term(const LowRankOptions& options) {
  return Term("lowrank")
      .with("rank", options.rank, options.rank != LowRankOptions().rank)
      .with("columns", options.columns, options.columns != 0)
      .with("factors", options.factors, options.quantized());
}

// The most that "auto" allows itself (see `Codec::adaptive`). It admits eden2 where values are
// encoded once, and eden3 where their sum is encoded again. The next lossier codec costs even an
// insensitive run about 1% of its loss: see docs/performance.md.
constexpr float kErrorCeiling = 0.15F;

std::optional<float> parse_error_budget(const Options& options) {
  return options.number("error", "0 or more", [](float error) { return error >= 0; });
}

// The format of "auto" when nothing is known about the link or the model: int8 if the budget covers
// the error of encoding with int8 twice, and otherwise exact.
FormatPtr make_auto_fallback(const Options& options) {
  constexpr float kErrorOfInt8Twice = 1e-4F;
  if (parse_error_budget(options).value_or(kErrorCeiling) < kErrorOfInt8Twice) return nullptr;
  return make_int(8, Options("int8", {}));
}

const std::vector<Registration>& registry() {
  const auto exact = [](const Options&) { return FormatPtr(); };
  static const std::vector<std::string> int_options{"block", "mode", "grid", "rounding"};
  static const std::vector<Registration> formats{
      {"none", {}, exact},
      {"lossless", {}, exact},
      {"fp16", {}, [](const Options&) { return make_fp16(/*clamp=*/true); }},
      {"bf16", {}, [](const Options&) { return make_bf16(); }},
      {"meanstd16", {"block"}, make_meanstd16},
      {"int8", int_options, [](const Options& options) { return make_int(8, options); }},
      {"int4", int_options, [](const Options& options) { return make_int(4, options); }},
      {"uniform8", {"block"}, make_uniform8},
      {"quantile8", {"block"}, make_quantile8},
      {"blockwise8", {}, [](const Options&) { return make_blockwise8(); }},
      {"eden1", {}, [](const Options&) { return make_eden(1); }},
      {"eden2", {}, [](const Options&) { return make_eden(2); }},
      {"eden3", {}, [](const Options&) { return make_eden(3); }},
      {"eden4", {}, [](const Options&) { return make_eden(4); }},
      {"sign", {"block", "scale"}, make_sign, ResidualKind::kAccumulates},
      {"threshold1", {"threshold"}, make_threshold1, ResidualKind::kImplied},
      {"threshold2", {"threshold"}, make_threshold2, ResidualKind::kImplied},
      {"topk", {"fraction", "block", "bits"}, make_topk, ResidualKind::kAccumulates},
      {"lowrank",
       {"rank", "columns", "factors", "warm_start", "feedback", "warmup"},
       make_factor_format,
       ResidualKind::kImplied},
      {"auto", {"error"}, make_auto_fallback},
  };
  return formats;
}

// Returns the position of the '+' that begins "+ef". A '+' in a number, as in 1e+3, is skipped.
std::size_t find_suffix(std::string_view text) {
  for (std::size_t at = text.find('+'); at != text.npos; at = text.find('+', at + 1)) {
    const bool in_number = at + 1 < text.size() && text[at + 1] >= '0' && text[at + 1] <= '9';
    if (!in_number) return at;
  }
  return text.npos;
}

FeedbackOptions parse_feedback(std::string_view term) {
  if (Options::name_in(term) != "ef") {
    throw std::invalid_argument(unknown_name("codec suffix", Options::name_in(term), {"ef"}));
  }
  const Options options(term, {"beta", "reset", "bits"});
  const auto is_weight = [](float beta) { return beta >= 0 && beta <= 1; };
  return {.beta = options.number("beta", "from 0 to 1", is_weight).value_or(0),
          .reset = options.count("reset").value_or(0),
          .bits = std::stoi(options.one_of("bits", {"32", "16", "8"}))};
}

}  // namespace

Codec::Codec(std::string_view text) {
  const std::size_t plus = find_suffix(text);
  const std::string_view term = text.substr(0, plus);
  const auto entry = std::ranges::find(registry(), Options::name_in(term), &Registration::name);
  if (entry == registry().end()) {
    format_ = make_custom(term);
    if (!format_) {
      throw std::invalid_argument(unknown_name("codec", Options::name_in(term), codec_names()) +
                                  ". A codec of your own needs register_codec in every process, "
                                  "or --import on the command line");
    }
    if (plus != text.npos) feedback_ = parse_feedback(text.substr(plus + 1));
    return;
  }
  const Options options(term, entry->options);
  format_ = entry->make(options);
  packed_ = entry->name == "lossless";
  if (entry->name == "lowrank")
    low_rank_ = std::make_shared<LowRankOptions>(parse_low_rank(options));
  if (entry->name == "auto") {
    const std::optional<float> given = parse_error_budget(options);
    error_budget_ = given.value_or(kErrorCeiling);
    adaptive_ = !given;
  }
  implies_feedback_ = entry->residual == ResidualKind::kImplied;
  if (implies_feedback_ && !options.either("feedback", "on", "off")) feedback_.emplace();
  if (plus == text.npos) return;

  require(!error_budget_,
          "auto picks among codecs that need no feedback: use 'auto' alone, or name one as in "
          "'int4+ef'");
  require(!low_rank_ || feedback_, "choose either feedback=off or +ef");
  feedback_ = parse_feedback(text.substr(plus + 1));
  require(!low_rank_ || feedback_->beta == 0,
          "lowrank keeps no moving average of its errors: leave beta out");
  if (exact()) {
    throw std::invalid_argument(cat("'", term, "' makes no error to feed back: use '", term,
                                    "' alone, or a lossy codec as in 'int4+ef'"));
  }
  if (entry->residual == ResidualKind::kSmall) return;
  if (feedback_->beta == 1 || feedback_->reset == 1) {
    feedback_.emplace();
    throw std::invalid_argument(
        cat("'", term, "' sends most values only once they have piled up in ",
            "the residual, which beta=1 or reset=1 keeps empty: use '", name(), "'"));
  }
  if (const int bits = std::exchange(feedback_->bits, 32); bits != 32) {
    throw std::invalid_argument(cat("'", term, "' lets values pile up in the residual, where ",
                                    bits, " bits would round small ones away for good: use '",
                                    name(), "', or more bits as in 'int4+ef:bits=", bits, "'"));
  }
}

std::string Codec::name() const {
  if (error_budget_) return Term("auto").with("error", *error_budget_, !adaptive_).text();
  std::string term = !low_rank_ ? format_name()
                                : low_rank_term(*low_rank_)
                                      .with("warm_start", "off", !low_rank_->warm_start)
                                      .with("feedback", "off", !feedback_)
                                      .with("warmup", low_rank_->warmup, low_rank_->warmup != 0)
                                      .text();
  if (!feedback_ || (implies_feedback_ && *feedback_ == FeedbackOptions())) return term;
  return term + Term("+ef")
                    .with("beta", feedback_->beta, feedback_->beta != 0)
                    .with("reset", feedback_->reset, feedback_->reset != 0)
                    .with("bits", feedback_->bits, feedback_->bits != 32)
                    .text();
}

std::string Codec::format_name() const {
  if (exact()) return packed_ ? "lossless" : "none";
  return low_rank_ ? low_rank_term(*low_rank_).text() : format_->name();
}

const CustomCodec* Codec::custom() const { return exact() ? nullptr : format_->custom(); }

bool Codec::randomized() const { return !exact() && format_->randomized(); }

double Codec::ratio(DType dtype) const {
  const Codec applied = for_dtype(dtype);
  if (applied.exact()) return applied.packed_ ? lossless::typical_ratio(dtype) : 1;
  const double ratio = format_->nominal_bits() / static_cast<double>(8 * item_size(dtype));
  if (!low_rank_) return ratio;
  const auto side = static_cast<double>(with_columns(1024).low_rank_->columns);
  const double fraction = 2 * static_cast<double>(low_rank_->rank) / side;
  return fraction < 1 ? fraction * ratio : 1;
}

Codec Codec::for_dtype(DType dtype) const {
  return (packed_ ? lossless::applies_to(dtype) : is_floating(dtype)) ? *this : Codec();
}

Codec Codec::for_whole(DType dtype, const Shape& shape) const {
  Codec applied = for_dtype(dtype);
  if (applied.exact()) return applied;
  if (low_rank_) return with_columns(shape.empty() ? 1 : shape.back()).for_matrix(count_of(shape));
  if (FormatPtr fitted = format_->for_whole(shape)) applied.format_ = std::move(fitted);
  return applied;
}

Codec Codec::with_columns(std::size_t columns) const {
  if (!low_rank_ || low_rank_->columns != 0) return *this;
  LowRankOptions options = *low_rank_;
  options.columns = std::max<std::size_t>(columns, 1);
  Codec applied = *this;
  applied.low_rank_ = std::make_shared<LowRankOptions>(std::move(options));
  return applied;
}

Codec Codec::for_matrix(std::size_t count, std::size_t saving) const {
  if (!low_rank_) return *this;
  const std::size_t columns = low_rank_->columns;
  if (columns == 0 || count % columns != 0) {
    throw std::invalid_argument(cat(count, " values do not make whole rows of columns=", columns));
  }
  const std::size_t rows = count / columns;
  // A rank above the smaller dimension is clamped, and saves nothing.
  const std::size_t rank = std::min({low_rank_->rank, rows, columns});
  return saving * rank * (rows + columns) < count ? *this : Codec();
}

Codec Codec::without_feedback() const {
  Codec applied = *this;
  applied.feedback_.reset();
  return applied;
}

Codec Codec::scaled(float factor) const {
  require(std::isfinite(factor) && factor > 0, "the loss scale must be positive and finite");
  Codec applied = *this;
  if (FormatPtr fitted = exact() || factor == 1 ? nullptr : format_->scaled(factor))
    applied.format_ = std::move(fitted);
  return applied;
}

std::vector<std::string> codec_names() {
  std::vector<std::string> names;
  for (const Registration& entry : registry()) names.push_back(entry.name);
  for (const std::string& name : custom_codec_names()) names.push_back(name);
  return names;
}

void register_codec(const std::string& name, std::shared_ptr<const CustomCodec> codec) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789_";
  require(codec != nullptr, "there is no codec to register");
  require(!name.empty() && name.size() <= 32 && name[0] >= 'a' &&
              name.find_first_not_of(kAllowed) == name.npos,
          cat("a codec's name has up to 32 lowercase letters, digits and underscores, and begins ",
              "with a letter, unlike '", printable(name), "'"));
  require(std::ranges::find(registry(), name, &Registration::name) == registry().end(),
          cat("'", name, "' is a built-in codec: choose another name"));
  add_custom_codec(name, std::move(codec));
}

}  // namespace thinwire
