// The element-wise loops of the optimizers.

#include <algorithm>
#include <cmath>

#include "codec/simd.h"
#include "store/update_rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Tells the compiler that the next loop's iterations do not depend on each other.
#ifdef __clang__
#define THINWIRE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define THINWIRE_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Plain loops, which the compiler vectorises once for each instruction set. Each value takes the
// same IEEE operations in all of them.
HWY_BEFORE_NAMESPACE();
namespace thinwire::kv::HWY_NAMESPACE {
namespace {

// One step on `count` weights `w`, by the gradient `g`. `state1` is SGD's momentum, Adam's first
// moment or Adagrad's sum. `state2` is Adam's second moment, and `state3` is AMSGrad's maximum.
template <class T>
struct StepKernels {
  HWY_INLINE T gradient(std::size_t i) const {
    return std::min(std::max(g[i] * gradient_scale, -clip), clip) + decay * w[i];
  }

  HWY_INLINE void add() const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) w[i] += g[i] * gradient_scale;
  }

  HWY_INLINE void sgd() const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) w[i] -= step_size * gradient(i);
  }

  template <bool kNesterov>
  HWY_INLINE void momentum(T beta, T gradient_weight) const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T m = state1[i] = beta * state1[i] + gradient_weight * d;
      w[i] -= step_size * (kNesterov ? d + beta * m : m);
    }
  }

  template <bool kAmsgrad>
  HWY_INLINE void adam(const Update& update) const {
    const UpdateRule& rule = update.rule;
    const T decay_factor = rule.decoupled ? 1 - rule.lr * rule.weight_decay : 1;
    const T one_minus_beta1 = 1 - rule.beta1;
    const T beta2 = rule.beta2;
    const T one_minus_beta2 = 1 - rule.beta2;
    const T unbias = 1 / update.root_correction;
    const T eps = rule.eps;
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T m = state1[i] += (d - state1[i]) * one_minus_beta1;
      T v = state2[i] = beta2 * state2[i] + one_minus_beta2 * d * d;
      if constexpr (kAmsgrad) v = state3[i] = std::max(state3[i], v);
      w[i] = w[i] * decay_factor - step_size * m / (std::sqrt(v) * unbias + eps);
    }
  }

  // The sum is kept without its initial value, so that a table's untouched rows take no memory.
  HWY_INLINE void adagrad(T initial, T eps) const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T sum = state1[i] += d * d;
      w[i] -= step_size * d / (std::sqrt(initial + sum) + eps);
    }
  }

  std::size_t count;
  const T* g;
  T* w;
  T* state1;
  T* state2;
  T* state3;
  T gradient_scale;
  T clip;
  T decay;
  T step_size;
};

template <class T>
HWY_INLINE void apply_as(const Update& update, const std::byte* gradient,
                         const Update::Arrays& arrays, std::size_t count) {
  const UpdateRule& rule = update.rule;
  const auto array = [&](int index) { return reinterpret_cast<T*>(arrays[index]); };
  const StepKernels<T> kernels{count,
                               reinterpret_cast<const T*>(gradient),
                               array(0),
                               array(1),
                               array(2),
                               array(3),
                               T(rule.gradient_scale),
                               T(rule.clip),
                               T(rule.decoupled ? 0 : rule.weight_decay),
                               T(update.step_size)};
  if (rule.kind == OptimizerKind::kAdd) return kernels.add();
  if (rule.kind == OptimizerKind::kAdagrad) return kernels.adagrad(rule.initial_sum, rule.eps);
  if (rule.kind == OptimizerKind::kAdam)
    return rule.amsgrad ? kernels.template adam<true>(update)
                        : kernels.template adam<false>(update);
  if (rule.beta1 == 0) return kernels.sgd();
  rule.nesterov ? kernels.template momentum<true>(rule.beta1, 1)
                : kernels.template momentum<false>(rule.beta1, 1 - rule.dampening);
}

void apply_rule(const Update& update, bool is_fp64, const std::byte* gradient,
                const Update::Arrays& arrays, std::size_t count) {
  is_fp64 ? apply_as<double>(update, gradient, arrays, count)
          : apply_as<float>(update, gradient, arrays, count);
}

}  // namespace
}  // namespace thinwire::kv::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace thinwire::kv {

HWY_EXPORT(apply_rule);

void Update::apply(DType dtype, const std::byte* gradient, const Arrays& arrays,
                   std::size_t count) const {
  HWY_DYNAMIC_DISPATCH(apply_rule)(*this, dtype == DType::kFloat64, gradient, arrays, count);
}

}  // namespace thinwire::kv
#endif  // HWY_ONCE
