#include "thinwire/collective/cost_model.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "codec/step.h"

namespace thinwire {
namespace {

// A step that is shorter by less than this share is not worth more error.
constexpr double kTolerance = 0.02;

// With the squared error of one encoding, relative to that of normal values. fp16 is absent, as it
// flushes small gradients to zero, and so is int4, which errs more than eden4 and with a bias.
constexpr std::pair<const char*, double> kLadder[] = {
    {"none", 0},      {"bf16", 2.8e-6}, {"int8", 4.8e-5}, {"eden4", 0.0096},
    {"eden3", 0.036}, {"eden2", 0.133}, {"eden1", 0.571},
};

// A load under one codec.
struct Option {
  Codec codec;
  double busy = 0;  // For so long it keeps the next load waiting.
  double work = 0;
  double harm = 0;  // Every value counts alike, as under an optimizer that scales each by itself.
};

Option price(const CostModel& model, const Load& load) {
  const double bytes = model.bytes_sent(load);
  const auto speed = model.coding.find(load.codec.name());
  const double coding = speed == model.coding.end()
                            ? 0
                            : speed->second * static_cast<double>(load.count) *
                                  (model.scatters ? 2.0 / 3 : 1);  // Nothing comes back to decode.
  const double work = coding + bytes * model.work_per_byte;
  return {load.codec, std::max(bytes / model.bytes_per_second, work), work};
}

// The mildest first. A load with a codec of its own has only that.
std::vector<Option> options_for(const CostModel& model, Load load) {
  const auto budget = load.codec.error_budget();
  if (!budget) return {price(model, load)};
  std::vector<Option> options;
  for (const Codec& candidate : CostModel::candidates()) {
    load.codec = candidate.for_dtype(load.dtype);
    const double error = model.error(load.codec);
    if (error > *budget) break;
    options.push_back(price(model, load));
    options.back().harm = error * static_cast<double>(load.count);
  }
  return options;
}

// The loads of one step, each with one of its options.
class Schedule {
 public:
  struct Move {
    std::size_t load;
    std::size_t option;
  };

  Schedule(const CostModel& model, std::span<const Load> loads)
      : latency_(model.latency), loads_(loads), taken_(loads.size()) {
    if (model.ranks < 1 || model.hosts < 1 || !(model.bytes_per_second > 0))
      throw std::invalid_argument("a cost model needs ranks, hosts and a rate above zero");
    for (const Load& load : loads) options_.push_back(options_for(model, load));
    update();
  }

  const Forecast& forecast() const { return forecast_; }
  const Codec& codec(Move move) const { return options_[move.load][move.option].codec; }

  void apply(Move move) {
    taken_[move.load] = move.option;
    update();
  }

  /// The one that saves the most time for its harm. Of equals the last, which least can hide.
  std::optional<Move> best_move() const {
    std::optional<Move> best;
    double best_yield = 0;
    for (std::size_t i = loads_.size(); i-- > 0;) {
      const Option& from = options_[i][taken_[i]];
      for (std::size_t k = taken_[i] + 1; k < options_[i].size(); ++k) {
        const Option& to = options_[i][k];
        const double saving = from.work - to.work + (i >= backlog_ ? from.busy - to.busy : 0);
        if (saving <= best_yield * (to.harm - from.harm) * (1 + 1e-6)) continue;
        best = {i, k};
        best_yield = saving / (to.harm - from.harm);
      }
    }
    return best;
  }

 private:
  // Time is counted from the end of computing.
  void update() {
    double idle_at = -HUGE_VAL;
    forecast_ = {};
    for (std::size_t i = 0; i < loads_.size(); ++i) {
      const Option& option = options_[i][taken_[i]];
      if (idle_at < -loads_[i].lead) backlog_ = i;
      idle_at = std::max(idle_at, -loads_[i].lead) + option.busy;
      forecast_.work += option.work;
    }
    forecast_.wait = std::max(idle_at + latency_, 0.0);
    if (forecast_.wait == 0) backlog_ = loads_.size();
    // What is done while training waits takes nothing more from it.
    forecast_.work = std::max(forecast_.work - forecast_.wait * busy_share(), 0.0);
  }

  double busy_share() const {
    double work = 0;
    double busy = 0;
    for (std::size_t i = backlog_; i < loads_.size(); ++i) {
      work += options_[i][taken_[i]].work;
      busy += options_[i][taken_[i]].busy;
    }
    return busy > 0 ? work / (busy + latency_) : 0;
  }

  double latency_;
  std::span<const Load> loads_;
  std::vector<std::vector<Option>> options_;
  std::vector<std::size_t> taken_;
  Forecast forecast_;
  std::size_t backlog_ = 0;  // From this load on, the link never rests, and training waits for it.
};

}  // namespace

const std::vector<Codec>& CostModel::candidates() {
  static const std::vector<Codec> codecs = [] {
    std::vector<Codec> all;
    for (const auto& [name, error] : kLadder) all.emplace_back(name);
    return all;
  }();
  return codecs;
}

double CostModel::bytes_sent(const Load& load) const {
  const Codec codec = load.codec.for_dtype(load.dtype);
  const double payload =
      codec.low_rank() != nullptr || codec.packed()
          ? codec.ratio(load.dtype) * static_cast<double>(load.count * item_size(load.dtype))
          : static_cast<double>(payload_bound(codec, load.dtype, load.count));
  const int ends = hosts > 1 ? hosts : ranks;
  return payload * (scatters ? 1 : 2) * (ends - 1) / ends;
}

double CostModel::error(const Codec& candidate) const {
  const auto* rung = std::ranges::find(kLadder, candidate.name(), [](auto r) { return r.first; });
  if (rung == std::end(kLadder))
    throw std::invalid_argument("'" + candidate.name() + "' is not among the candidates of auto");
  // All values but the owner's are coded on the way there, and the sum on the way back.
  const double codings = ranks > 2 && !scatters ? 2 - 1.0 / ranks : 1;
  return static_cast<float>(rung->second *
                            codings);  // As a budget is, so that the two can be equal.
}

Forecast CostModel::forecast(std::span<const Load> loads) const {
  if (std::ranges::any_of(loads, [](auto& load) { return load.codec.error_budget().has_value(); }))
    throw std::invalid_argument("choose a codec for each 'auto' before asking for a forecast");
  return Schedule(*this, loads).forecast();
}

// Trades error for time, best bargain first, until none is left. Then it keeps only the first of
// those trades, which already come close.
std::vector<Load> CostModel::choose(std::vector<Load> loads, double compute) const {
  Schedule schedule(*this, loads);
  std::vector<Schedule::Move> moves;
  std::vector<double> steps{compute + schedule.forecast().total()};
  while (const auto move = schedule.best_move()) {
    schedule.apply(moves.emplace_back(*move));
    steps.push_back(compute + schedule.forecast().total());
  }
  const double enough = std::ranges::min(steps) * (1 + kTolerance);
  for (std::size_t i = 0; i < loads.size(); ++i) loads[i].codec = schedule.codec({i, 0});
  for (std::size_t i = 0; steps[i] > enough; ++i)
    loads[moves[i].load].codec = schedule.codec(moves[i]);
  return loads;
}

}  // namespace thinwire
