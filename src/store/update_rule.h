#pragma once

// The optimizers that servers run.

#include <array>
#include <cstdint>

#include "thinwire/core/dtype.h"
#include "thinwire/store/optimizer.h"

namespace thinwire::kv {

/// Optimizers of one kind can take over each other's state. Checkpoints store these numbers.
enum class OptimizerKind : std::uint8_t { kReplace, kAdd, kSgd, kAdam, kAdagrad };

inline constexpr std::size_t kMaxStateArrays = 3;

/// An `Optimizer` with its settings checked and unpacked into fields.
struct UpdateRule {
  UpdateRule() = default;
  explicit UpdateRule(const Optimizer& optimizer);

  /// The number of state arrays that the optimizer keeps beside the values.
  std::size_t state_count() const;

  OptimizerKind kind = OptimizerKind::kReplace;
  bool lazy = false;       ///< Whether a sparse push updates only its own rows.
  bool decoupled = false;  ///< Whether the weight decay is AdamW's.
  bool nesterov = false;
  bool amsgrad = false;
  double gradient_scale = 1;  ///< The setting `rescale`, negated under `maximize`.
  double clip = 0;
  double lr = 0;
  double lr_decay = 0;
  double weight_decay = 0;
  double beta1 = 0;  ///< For SGD, the momentum.
  double beta2 = 0;
  double dampening = 0;
  double eps = 0;
  double initial_sum = 0;  ///< Adagrad's `initial_accumulator_value`.
};

/// One optimizer step, on fp32 or fp64 values.
struct Update {
  Update() = default;
  /// `step` counts from 1. `fresh` says whether the state is new.
  Update(const UpdateRule& rule, std::uint64_t step, bool fresh);

  /// Pointers to the values, and then to each state array.
  using Arrays = std::array<std::byte*, 1 + kMaxStateArrays>;
  void apply(DType dtype, const std::byte* gradient, const Arrays& arrays, std::size_t count) const;

  UpdateRule rule;
  double step_size = 0;  ///< The learning rate after Adagrad's decay or Adam's bias correction.
  double root_correction = 1;  ///< The square root of Adam's second bias correction.
};

}  // namespace thinwire::kv
