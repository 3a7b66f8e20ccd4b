// Each optimizer's defaults and checks, and the scalar part of a step. update.cpp has the loops.

#include "thinwire/store/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "core/maps.h"
#include "core/text.h"
#include "store/update_rule.h"

namespace thinwire {
namespace {

using Settings = std::map<std::string, double>;
using kv::OptimizerKind;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

Settings with_common_settings(Settings specific) {
  specific.insert(
      {{"rescale", 1}, {"clip", kUnlimited}, {"lazy", 1}, {"weight_decay", 0}, {"maximize", 0}});
  return specific;
}

// The kind and the default settings of each optimizer, by name.
const std::map<std::string, std::pair<OptimizerKind, Settings>>& known_optimizers() {
  const auto adam = [](double weight_decay) {
    return with_common_settings({{"lr", 1e-3},
                                 {"beta1", 0.9},
                                 {"beta2", 0.999},
                                 {"eps", 1e-8},
                                 {"amsgrad", 0},
                                 {"weight_decay", weight_decay}});
  };
  static const auto& all = *new std::map<std::string, std::pair<OptimizerKind, Settings>>{
      {"none", {OptimizerKind::kReplace, {}}},
      {"add", {OptimizerKind::kAdd, {{"rescale", 1}}}},
      {"sgd",
       {OptimizerKind::kSgd,
        with_common_settings({{"lr", 1e-3}, {"momentum", 0}, {"dampening", 0}, {"nesterov", 0}})}},
      {"adam", {OptimizerKind::kAdam, adam(0)}},
      {"adamw", {OptimizerKind::kAdam, adam(1e-2)}},
      {"adagrad",
       {OptimizerKind::kAdagrad,
        with_common_settings(
            {{"lr", 1e-2}, {"lr_decay", 0}, {"eps", 1e-10}, {"initial_accumulator_value", 0}})}},
  };
  return all;
}

void check_setting(const std::string& name, double value) {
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
  const auto found = known_optimizers().find(name);
  if (found == known_optimizers().end())
    throw std::invalid_argument(unknown_name("optimizer", name, keys_of(known_optimizers())));
  Settings all = found->second.second;
  for (const auto& [setting, value] : settings) {
    if (!all.contains(setting))
      throw std::invalid_argument(unknown_name(cat("setting of ", name), setting, keys_of(all)));
    check_setting(setting, all[setting] = value);
  }
  if (name == "sgd" && all["nesterov"] != 0 && (all["momentum"] == 0 || all["dampening"] != 0))
    throw std::invalid_argument("nesterov needs a momentum, and no dampening");
  return {name, all};
}

namespace kv {

UpdateRule::UpdateRule(const Optimizer& optimizer) {
  Settings all = optimizer.completed().settings;
  kind = known_optimizers().at(optimizer.name).first;
  lazy = all["lazy"] != 0 || kind == OptimizerKind::kAdd;
  decoupled = optimizer.name == "adamw";
  nesterov = all["nesterov"] != 0;
  amsgrad = all["amsgrad"] != 0;
  gradient_scale = all["maximize"] != 0 ? -all["rescale"] : all["rescale"];
  clip = all["clip"];
  lr = all["lr"];
  lr_decay = all["lr_decay"];
  weight_decay = all["weight_decay"];
  beta1 = all[kind == OptimizerKind::kSgd ? "momentum" : "beta1"];
  beta2 = all["beta2"];
  dampening = all["dampening"];
  eps = all["eps"];
  initial_sum = all["initial_accumulator_value"];
}

std::size_t UpdateRule::state_count() const {
  if (kind == OptimizerKind::kAdam) return amsgrad ? 3 : 2;
  return kind == OptimizerKind::kAdagrad || (kind == OptimizerKind::kSgd && beta1 != 0) ? 1 : 0;
}

Update::Update(const UpdateRule& source, std::uint64_t step, bool fresh)
    : rule(source), step_size(source.lr) {
  const auto t = static_cast<double>(step);
  if (fresh) rule.dampening = 0;  // The momentum begins as the first gradient.
  if (rule.kind == OptimizerKind::kAdagrad) step_size /= 1 + (t - 1) * rule.lr_decay;
  if (rule.kind != OptimizerKind::kAdam) return;
  step_size /= 1 - std::pow(rule.beta1, t);
  root_correction = std::sqrt(1 - std::pow(rule.beta2, t));
}

}  // namespace kv
}  // namespace thinwire
