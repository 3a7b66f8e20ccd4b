#pragma once

// Policies: rules that choose a codec for each tensor.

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

/// What a tensor is in training, if the caller has said so.
enum class Role : std::uint8_t { kUnspecified, kActivation, kParameter, kGradient, kOptimizer };

/// What a policy knows about a tensor. The dtype and shape are those of the whole tensor, even when
/// only a part is being encoded.
struct TensorInfo {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string key;           ///< The tensor's name, if it has one.
  std::size_t position = 0;  ///< The tensor's index among the tensors of one call.
  Role role = Role::kUnspecified;
  /// The index of the part, if the tensor is encoded in parts.
  std::size_t part_index = 0;
  /// The largest number of values in a part, if the tensor is encoded in parts.
  std::optional<std::size_t> part_size;

  /// Returns the number of values in the whole tensor.
  std::size_t count() const { return count_of(shape); }
};

/// A fixed codec, or a rule that picks a codec or another policy for each tensor. A rule runs on
/// the caller's thread, before anything is sent. In a collective, all ranks must make the same
/// choice.
class Policy {
 public:
  /// A callback that receives a tensor's description and the codec that was chosen for it.
  using Observer = std::function<void(const TensorInfo&, const Codec&)>;

  /// Creates a policy that always picks "none".
  Policy() = default;
  /// Creates a policy that always picks `codec`, which is a `Codec` or a codec string.
  /// @throws std::invalid_argument if the string is not a valid codec.
  template <std::convertible_to<Codec> Fixed>
  Policy(const Fixed& codec) : codec_(codec) {}  // NOLINT(google-explicit-constructor)
  /// Creates a policy from a callable that takes a `TensorInfo`, and returns a codec, a codec
  /// string or another policy.
  template <std::invocable<const TensorInfo&> Rule>
  Policy(Rule rule)  // NOLINT(google-explicit-constructor)
      : rule_([rule](const TensorInfo& info, bool encoding) {
          return Policy(rule(info)).resolve(info, encoding);
        }) {}

  /// Returns the codec that a tensor would get, without calling observers. Throws what the rule
  /// throws.
  Codec choose(const TensorInfo& info) const { return resolve(info, /*encoding=*/false); }
  /// Returns the codec for a tensor that is about to be encoded, and calls the observers. Throws
  /// what the rule or an observer throws.
  Codec use(const TensorInfo& info) const { return resolve(info, /*encoding=*/true); }

  friend Policy observe(Policy policy, Observer observer);

 private:
  Codec resolve(const TensorInfo& info, bool encoding) const {
    return rule_ ? rule_(info, encoding) : codec_;
  }

  Codec codec_;
  std::function<Codec(const TensorInfo&, bool encoding)> rule_;
};

/// Returns a policy that picks `large` for tensors of at least `threshold` values, and `small` for
/// all others.
Policy by_size(std::size_t threshold, Policy small, Policy large);

/// Returns a policy that looks up a tensor's role in `choices`. Unlisted roles get `otherwise`.
Policy by_role(std::map<Role, Policy> choices, Policy otherwise = {});

/// Returns a policy that chooses by a tensor's key.
/// @param choices Pairs of a name or shell pattern, and its policy. An exact name takes precedence,
///   and then the first pattern that matches.
/// @param otherwise The policy for a tensor that matches no entry. If there is none, choosing a
///   codec for such a tensor throws `std::invalid_argument`.
Policy per_tensor(std::vector<std::pair<std::string, Policy>> choices,
                  std::optional<Policy> otherwise = {});
/// Returns a policy that picks `choices[info.position]`. `otherwise` is as for `per_tensor`.
Policy per_position(std::vector<Policy> choices, std::optional<Policy> otherwise = {});

/// Returns a policy that chooses as `policy` does, and calls `observer` for each tensor that is
/// about to be encoded.
Policy observe(Policy policy, Policy::Observer observer);

}  // namespace thinwire
