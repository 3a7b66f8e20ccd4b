#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace thinwire {

/// The kernels that this build has and this CPU runs, best first. The last is always "scalar", the
/// reference. All of them give the same bytes.
std::vector<std::string> instruction_sets();
/// The one in use: the best, unless another was chosen.
std::string instruction_set();
/// For tests and benchmarks. It applies to the whole process, so call it while nothing is coding.
void set_instruction_set(std::string_view name);

}  // namespace thinwire
