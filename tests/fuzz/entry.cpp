// What libFuzzer calls: thinwire_fuzz --target=NAME CORPUS [OPTION...]

#include <filesystem>
#include <fstream>

#include "targets.h"

using thinwire::fuzz::Target;

namespace {
const Target* chosen = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming)

/// Puts the target's seeds into the corpus. Without a target, it lists them all.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::vector<std::string> given(*arguments + 1, *arguments + *count);
  for (const Target* target : thinwire::fuzz::kTargets) {
    if (given.empty()) std::puts(target->name);
    if (given.size() >= 2 && given[0] == thinwire::cat("--target=", target->name)) chosen = target;
  }
  if (chosen == nullptr) std::exit(given.empty() ? 0 : 2);
  if (!std::filesystem::is_directory(given[1])) return 0;  // It is one input, to be run again.
  int number = 0;
  for (const std::string& seed : chosen->seeds())
    std::ofstream(thinwire::cat(given[1], "/seed-", number++), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  chosen->run(thinwire::fuzz::Input({data, size}));
  return 0;
}

// NOLINTEND(readability-identifier-naming)
