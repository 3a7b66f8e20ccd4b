#pragma once

#include <array>
#include <cstdint>

#include "thinwire/core/dtype.h"
#include "thinwire/store/optimizer.h"

namespace thinwire::kv {

/// Optimizers of one kind can take over each other's state. Checkpoints hold these numbers.
enum class Kind : std::uint8_t { kReplace, kAdd, kSgd, kAdam, kAdagrad };

inline constexpr std::size_t kMostStates = 3;

/// An `Optimizer`, ready for use.
struct Rule {
  Rule() = default;
  explicit Rule(const Optimizer& optimizer);

  /// How many arrays it keeps beside the values.
  std::size_t states() const;

  Kind kind = Kind::kReplace;
  bool lazy = false;
  bool decoupled = false;
  bool nesterov = false;
  bool amsgrad = false;
  double gain = 1;
  double clip = 0;
  double lr = 0;
  double lr_decay = 0;
  double weight_decay = 0;
  double beta1 = 0;  ///< Or the momentum.
  double beta2 = 0;
  double dampening = 0;
  double eps = 0;
  double initial_sum = 0;
};

/// One step of a rule, on fp32 or fp64.
struct Update {
  Update() = default;
  /// `step` counts from 1. `fresh` says whether the state is new.
  Update(const Rule& rule, std::uint64_t step, bool fresh);

  /// The values, and then their state.
  using Arrays = std::array<std::byte*, 1 + kMostStates>;
  void apply(DType dtype, const std::byte* gradient, const Arrays& arrays, std::size_t count) const;

  Rule rule;
  double rate = 0;
  double root_correction = 1;  ///< Of Adam's second moment.
};

}  // namespace thinwire::kv
