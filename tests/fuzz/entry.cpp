// The entry points for libFuzzer. Usage: thinwire_fuzz --target=NAME CORPUS [OPTION...]

#include <filesystem>
#include <fstream>

#include "targets.h"

using thinwire::fuzz::Target;

namespace {
const Target* selected_target = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming)

// Selects the target and writes its seeds into the corpus. Without arguments, lists all targets.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::vector<std::string> args(*arguments + 1, *arguments + *count);
  for (const Target* target : thinwire::fuzz::kTargets) {
    if (args.empty()) std::puts(target->name);
    if (args.size() >= 2 && args[0] == thinwire::cat("--target=", target->name))
      selected_target = target;
  }
  if (selected_target == nullptr) std::exit(args.empty() ? 0 : 2);
  // A file in place of the corpus is a single input to replay.
  if (!std::filesystem::is_directory(args[1])) return 0;
  int number = 0;
  for (const std::string& seed : selected_target->seeds())
    std::ofstream(thinwire::cat(args[1], "/seed-", number++), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  selected_target->run(thinwire::fuzz::Input({data, size}));
  return 0;
}

// NOLINTEND(readability-identifier-naming)
