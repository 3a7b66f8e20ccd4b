#pragma once

// Selects the SIMD instruction set that the CPU kernels use.

#include <string>
#include <string_view>
#include <vector>

namespace thinwire {

/// Returns the instruction sets that both this build and this CPU support, best first. The last is
/// always "scalar", the reference implementation. All of them give the same bytes.
std::vector<std::string> instruction_sets();
/// Returns the instruction set in use: the best, unless `set_instruction_set` chose another.
std::string instruction_set();
/// Selects an instruction set, for tests and benchmarks. The choice applies to the whole process,
/// so call this while nothing is being encoded or decoded.
/// @throws std::invalid_argument if `name` is not in `instruction_sets()`.
void set_instruction_set(std::string_view name);

}  // namespace thinwire
