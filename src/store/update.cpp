#include <algorithm>
#include <cmath>

#include "codec/simd.h"
#include "store/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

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

template <class T>
struct Loops {
  HWY_INLINE T gradient(std::size_t i) const {
    return std::min(std::max(g[i] * gain, -clip), clip) + decay * w[i];
  }

  HWY_INLINE void add() const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) w[i] += g[i] * gain;
  }

  HWY_INLINE void descend() const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) w[i] -= rate * gradient(i);
  }

  template <bool kNesterov>
  HWY_INLINE void momentum(T beta, T share) const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T m = first[i] = beta * first[i] + share * d;
      w[i] -= rate * (kNesterov ? d + beta * m : m);
    }
  }

  template <bool kAmsgrad>
  HWY_INLINE void adam(const Update& update) const {
    const Rule& rule = update.rule;
    const T kept = rule.decoupled ? 1 - rule.lr * rule.weight_decay : 1;
    const T share1 = 1 - rule.beta1;
    const T beta2 = rule.beta2;
    const T share2 = 1 - rule.beta2;
    const T unbias = 1 / update.root_correction;
    const T eps = rule.eps;
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T m = first[i] += (d - first[i]) * share1;
      T v = second[i] = beta2 * second[i] + share2 * d * d;
      if constexpr (kAmsgrad) v = third[i] = std::max(third[i], v);
      w[i] = w[i] * kept - rate * m / (std::sqrt(v) * unbias + eps);
    }
  }

  // The sum is kept without its initial value, so that a table's untouched rows take no memory.
  HWY_INLINE void adagrad(T initial, T eps) const {
    THINWIRE_INDEPENDENT
    for (std::size_t i = 0; i < count; ++i) {
      const T d = gradient(i);
      const T sum = first[i] += d * d;
      w[i] -= rate * d / (std::sqrt(initial + sum) + eps);
    }
  }

  std::size_t count;
  const T* g;
  T* w;
  T* first;
  T* second;
  T* third;
  T gain;
  T clip;
  T decay;
  T rate;
};

template <class T>
HWY_INLINE void apply_as(const Update& update, const std::byte* gradient,
                         const Update::Arrays& arrays, std::size_t count) {
  const Rule& rule = update.rule;
  const auto at = [&](int number) { return reinterpret_cast<T*>(arrays[number]); };
  const Loops<T> loops{count,
                       reinterpret_cast<const T*>(gradient),
                       at(0),
                       at(1),
                       at(2),
                       at(3),
                       T(rule.gain),
                       T(rule.clip),
                       T(rule.decoupled ? 0 : rule.weight_decay),
                       T(update.rate)};
  if (rule.kind == Kind::kAdd) return loops.add();
  if (rule.kind == Kind::kAdagrad) return loops.adagrad(rule.initial_sum, rule.eps);
  if (rule.kind == Kind::kAdam)
    return rule.amsgrad ? loops.template adam<true>(update) : loops.template adam<false>(update);
  if (rule.beta1 == 0) return loops.descend();
  rule.nesterov ? loops.template momentum<true>(rule.beta1, 1)
                : loops.template momentum<false>(rule.beta1, 1 - rule.dampening);
}

void apply_rule(const Update& update, bool doubles, const std::byte* gradient,
                const Update::Arrays& arrays, std::size_t count) {
  doubles ? apply_as<double>(update, gradient, arrays, count)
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
