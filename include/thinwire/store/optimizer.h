#pragma once

// The description of an optimizer that a parameter store's servers run.

#include <map>
#include <string>

namespace thinwire {

/// Says what a server does with a gradient. Names, defaults and formulas are `torch.optim`'s.
///
///     none     the gradient replaces the value
///     add      the gradient is added
///     sgd      lr, momentum, dampening, nesterov, weight_decay, maximize
///     adam     lr, beta1, beta2, eps, amsgrad, weight_decay, maximize
///     adamw    the same
///     adagrad  lr, lr_decay, initial_accumulator_value, eps, weight_decay, maximize
///
/// All but "none" multiply the gradient by `rescale`. The last four then clamp each element to
/// [-`clip`, `clip`], and unless `lazy` is 0 they update only the rows that were pushed. Flags are
/// 0 or 1.
struct Optimizer {
  /// Returns a copy in which each missing setting has its default.
  /// @throws std::invalid_argument if the name or a setting is unknown, or a setting is out of
  ///   range.
  Optimizer completed() const;

  std::string name = "none";               ///< One of the names above.
  std::map<std::string, double> settings;  ///< The settings that differ from the defaults.
};

}  // namespace thinwire
