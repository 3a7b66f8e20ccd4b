// Selects among Highway's SIMD targets and the scalar reference.

#include "thinwire/codec/instruction_set.h"

#include <atomic>
#include <stdexcept>

#include "codec/simd.h"
#include "core/text.h"

namespace thinwire {
namespace {

constexpr std::string_view kScalar = "scalar";

std::atomic<bool> use_simd = true;

// The list is cached, because Highway reports only the chosen target after one has been set.
const std::vector<std::int64_t>& vector_targets() {
  static const auto targets = [] {
    auto all = hwy::SupportedAndGeneratedTargets();
    std::erase_if(all, [](std::int64_t target) { return target & (HWY_SCALAR | HWY_EMU128); });
    return all;
  }();
  return targets;
}

}  // namespace

bool simd_enabled() { return use_simd.load(std::memory_order_relaxed); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const std::int64_t target : vector_targets()) names.emplace_back(hwy::TargetName(target));
  names.emplace_back(kScalar);
  return names;
}

std::string instruction_set() {
  for (const std::int64_t target : vector_targets()) {
    if (simd_enabled() && (hwy::SupportedTargets() & target) != 0) return hwy::TargetName(target);
  }
  return std::string(kScalar);
}

void set_instruction_set(std::string_view name) {
  for (const std::int64_t target : vector_targets()) {
    if (name != hwy::TargetName(target)) continue;
    hwy::SetSupportedTargetsForTest(target);
    use_simd = true;
    return;
  }
  if (name != kScalar) {
    throw std::invalid_argument(unknown_name("instruction set", name, instruction_sets()));
  }
  use_simd = false;
}

}  // namespace thinwire
