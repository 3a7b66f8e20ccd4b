#include "thinwire/store/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "core/text.h"
#include "store/rule.h"

namespace thinwire {
namespace {

using Settings = std::map<std::string, double>;
using kv::Kind;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

Settings descending(Settings own) {
  own.insert(
      {{"rescale", 1}, {"clip", kUnlimited}, {"lazy", 1}, {"weight_decay", 0}, {"maximize", 0}});
  return own;
}

const std::map<std::string, std::pair<Kind, Settings>>& known() {
  const auto adam = [](double weight_decay) {
    return descending({{"lr", 1e-3},
                       {"beta1", 0.9},
                       {"beta2", 0.999},
                       {"eps", 1e-8},
                       {"amsgrad", 0},
                       {"weight_decay", weight_decay}});
  };
  static const auto& all = *new std::map<std::string, std::pair<Kind, Settings>>{
      {"none", {Kind::kReplace, {}}},
      {"add", {Kind::kAdd, {{"rescale", 1}}}},
      {"sgd",
       {Kind::kSgd,
        descending({{"lr", 1e-3}, {"momentum", 0}, {"dampening", 0}, {"nesterov", 0}})}},
      {"adam", {Kind::kAdam, adam(0)}},
      {"adamw", {Kind::kAdam, adam(1e-2)}},
      {"adagrad",
       {Kind::kAdagrad,
        descending(
            {{"lr", 1e-2}, {"lr_decay", 0}, {"eps", 1e-10}, {"initial_accumulator_value", 0}})}},
  };
  return all;
}

template <class Map>
std::vector<std::string> names_in(const Map& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return names;
}

void check(const std::string& name, double value) {
  const auto expect = [&](bool holds, const char* range) {
    if (!holds)
      throw std::invalid_argument(
          cat(name, " must be ", range, ", not ", static_cast<float>(value)));
  };
  if (name == "clip") return expect(value > 0, "above 0");
  expect(std::isfinite(static_cast<float>(value)), "finite");
  if (name == "lazy" || name == "maximize" || name == "nesterov" || name == "amsgrad")
    expect(value == 0 || value == 1, "true or false");
  if (name.starts_with("beta")) expect(value < 1, "below 1");
  if (name != "rescale") expect(value >= 0, "from 0 up");
}

}  // namespace

Optimizer Optimizer::completed() const {
  const auto found = known().find(name);
  if (found == known().end())
    throw std::invalid_argument(unknown_name("optimizer", name, names_in(known())));
  Settings all = found->second.second;
  for (const auto& [setting, value] : settings) {
    if (!all.contains(setting))
      throw std::invalid_argument(unknown_name(cat("setting of ", name), setting, names_in(all)));
    check(setting, all[setting] = value);
  }
  if (name == "sgd" && all["nesterov"] != 0 && (all["momentum"] == 0 || all["dampening"] != 0))
    throw std::invalid_argument("nesterov needs a momentum, and no dampening");
  return {name, all};
}

namespace kv {

Rule::Rule(const Optimizer& optimizer) {
  Settings all = optimizer.completed().settings;
  kind = known().at(optimizer.name).first;
  lazy = all["lazy"] != 0 || kind == Kind::kAdd;
  decoupled = optimizer.name == "adamw";
  nesterov = all["nesterov"] != 0;
  amsgrad = all["amsgrad"] != 0;
  gain = all["maximize"] != 0 ? -all["rescale"] : all["rescale"];
  clip = all["clip"];
  lr = all["lr"];
  lr_decay = all["lr_decay"];
  weight_decay = all["weight_decay"];
  beta1 = all[kind == Kind::kSgd ? "momentum" : "beta1"];
  beta2 = all["beta2"];
  dampening = all["dampening"];
  eps = all["eps"];
  initial_sum = all["initial_accumulator_value"];
}

std::size_t Rule::states() const {
  if (kind == Kind::kAdam) return amsgrad ? 3 : 2;
  return kind == Kind::kAdagrad || (kind == Kind::kSgd && beta1 != 0) ? 1 : 0;
}

Update::Update(const Rule& given, std::uint64_t step, bool fresh) : rule(given), rate(given.lr) {
  const auto t = static_cast<double>(step);
  if (fresh) rule.dampening = 0;  // The momentum begins as the first gradient.
  if (rule.kind == Kind::kAdagrad) rate /= 1 + (t - 1) * rule.lr_decay;
  if (rule.kind != Kind::kAdam) return;
  rate /= 1 - std::pow(rule.beta1, t);
  root_correction = std::sqrt(1 - std::pow(rule.beta2, t));
}

}  // namespace kv
}  // namespace thinwire
