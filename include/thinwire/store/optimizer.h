#pragma once

#include <map>
#include <string>

namespace thinwire {

/// What a server does with a gradient, as data. Names, defaults and formulas are `torch.optim`'s.
///
///     none     the gradient replaces the value
///     add      the gradient is added
///     sgd      lr, momentum, dampening, nesterov, weight_decay, maximize
///     adam     lr, beta1, beta2, eps, amsgrad, weight_decay, maximize
///     adamw    the same
///     adagrad  lr, lr_decay, initial_accumulator_value, eps, weight_decay, maximize
///
/// All but the first multiply the gradient by `rescale`. The last four then limit it to `clip`
/// either way, and unless `lazy` is 0 they touch only the rows that were pushed. Flags are 0 or 1.
struct Optimizer {
  /// With all its defaults. Throws `std::invalid_argument` for what is unknown or out of range.
  Optimizer completed() const;

  std::string name = "none";
  std::map<std::string, double> settings;
};

}  // namespace thinwire
