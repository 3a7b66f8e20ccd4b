#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "thinwire/codec/codec.h"
#include "thinwire/core/tensor.h"

namespace thinwire {

enum class Role : std::uint8_t { kUnspecified, kActivation, kParameter, kGradient, kOptimizer };

/// What a policy knows of a tensor. It describes the whole, even when a part is being encoded.
struct TensorInfo {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string key;           ///< The tensor's name, if it has one.
  std::size_t position = 0;  ///< Its place among the tensors of one call.
  Role role = Role::kUnspecified;
  std::size_t part_index = 0;
  std::optional<std::size_t> part_size;  ///< The cap on a part's values, if it is encoded in parts.

  std::size_t count() const { return count_of(shape); }
};

/// A codec, or a rule that picks a codec or another policy for each tensor. It runs on the caller's
/// thread, before any traffic. In a collective, all ranks must come to the same choice.
class Policy {
 public:
  using Observer = std::function<void(const TensorInfo&, const Codec&)>;

  Policy() = default;
  template <std::convertible_to<Codec> Fixed>
  Policy(const Fixed& codec) : codec_(codec) {}  // NOLINT(google-explicit-constructor)
  template <std::invocable<const TensorInfo&> Rule>
  Policy(Rule rule)  // NOLINT(google-explicit-constructor)
      : rule_([rule](const TensorInfo& info, bool encoding) {
          return Policy(rule(info)).resolve(info, encoding);
        }) {}

  /// The codec that a tensor would get. No observer hears of it.
  Codec choose(const TensorInfo& info) const { return resolve(info, /*encoding=*/false); }
  /// The same, for a tensor that is about to be encoded.
  Codec use(const TensorInfo& info) const { return resolve(info, /*encoding=*/true); }

  friend Policy observe(Policy policy, Observer observer);

 private:
  Codec resolve(const TensorInfo& info, bool encoding) const {
    return rule_ ? rule_(info, encoding) : codec_;
  }

  Codec codec_;
  std::function<Codec(const TensorInfo&, bool encoding)> rule_;
};

/// `large` for tensors of at least `threshold` values, and `small` for the others.
Policy by_size(std::size_t threshold, Policy small, Policy large);

/// Roles that are not listed get `otherwise`.
Policy by_role(std::map<Role, Policy> choices, Policy otherwise = {});

/// Looks a tensor's key up: as a name, and then as the first shell pattern that matches. A tensor
/// that has no entry is a `std::invalid_argument`, unless there is an `otherwise`.
Policy per_tensor(std::vector<std::pair<std::string, Policy>> choices,
                  std::optional<Policy> otherwise = {});
/// The same by position.
Policy per_position(std::vector<Policy> choices, std::optional<Policy> otherwise = {});

/// Behaves as `policy`, and tells `observer` of each tensor that it is used for.
Policy observe(Policy policy, Policy::Observer observer);

}  // namespace thinwire
