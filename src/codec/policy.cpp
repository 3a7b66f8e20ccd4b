// Implements the standard policies (thinwire/codec/policy.h).

#include "thinwire/codec/policy.h"

#include <fnmatch.h>

#include <stdexcept>

#include "core/text.h"

namespace thinwire {
namespace {

Policy fallback_or_throw(const std::optional<Policy>& otherwise, const TensorInfo& info) {
  if (otherwise) return *otherwise;
  throw std::invalid_argument(cat("the policy has no codec for tensor ", info.position,
                                  info.key.empty() ? "" : cat(", '", printable(info.key), "'")));
}

}  // namespace

Policy by_size(std::size_t threshold, Policy small, Policy large) {
  return [threshold, small = std::move(small), large = std::move(large)](const TensorInfo& info) {
    return info.count() >= threshold ? large : small;
  };
}

Policy by_role(std::map<Role, Policy> choices, Policy otherwise) {
  return [choices = std::move(choices), otherwise = std::move(otherwise)](const TensorInfo& info) {
    const auto found = choices.find(info.role);
    return found != choices.end() ? found->second : otherwise;
  };
}

Policy per_tensor(std::vector<std::pair<std::string, Policy>> choices,
                  std::optional<Policy> otherwise) {
  return [choices = std::move(choices), otherwise = std::move(otherwise)](const TensorInfo& info) {
    for (const auto& [name, choice] : choices) {
      if (name == info.key) return choice;
    }
    for (const auto& [pattern, choice] : choices) {
      if (::fnmatch(pattern.c_str(), info.key.c_str(), FNM_NOESCAPE) == 0) return choice;
    }
    return fallback_or_throw(otherwise, info);
  };
}

Policy per_position(std::vector<Policy> choices, std::optional<Policy> otherwise) {
  return [choices = std::move(choices), otherwise = std::move(otherwise)](const TensorInfo& info) {
    return info.position < choices.size() ? choices[info.position]
                                          : fallback_or_throw(otherwise, info);
  };
}

Policy observe(Policy policy, Policy::Observer observer) {
  Policy observed;
  observed.rule_ = [policy = std::move(policy), observer = std::move(observer)](
                       const TensorInfo& info, bool encoding) {
    Codec codec = policy.resolve(info, encoding);
    if (encoding) observer(info, codec);
    return codec;
  };
  return observed;
}

}  // namespace thinwire
