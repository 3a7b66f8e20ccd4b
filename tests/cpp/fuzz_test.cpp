// Runs the fuzz targets without a fuzzer, on their seeds and on every stored finding.

#include <algorithm>
#include <filesystem>

#include "support.h"
#include "targets.h"

namespace thinwire::test {
namespace {

namespace fs = std::filesystem;

template <class Param>
class Replay : public testing::TestWithParam<Param> {
 protected:
  void TearDown() override { set_instruction_set(instruction_sets().front()); }

  static bool run(const fuzz::Target& target, const std::string& input) {
    return target.run(fuzz::Input(bytes_of(input)));
  }
};

using FuzzTarget = Replay<const fuzz::Target*>;

// With invalid seeds, the fuzzer would never get past the parser's first check.
TEST_P(FuzzTarget, AcceptsItsSeeds) {
  for (const std::string& seed : GetParam()->seeds())
    EXPECT_TRUE(run(*GetParam(), seed)) << testing::PrintToString(seed.substr(0, 100));
}

INSTANTIATE_TEST_SUITE_P(Parsers, FuzzTarget, testing::ValuesIn(fuzz::kTargets),
                         [](const auto& info) { return std::string(info.param->name); });

// Returns each finding as "TARGET/FILE". If there are none, GoogleTest fails the suite because it
// is never instantiated.
std::vector<std::string> stored_findings() {
  std::vector<std::string> findings;
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(THINWIRE_FINDINGS, ignored)) {
    if (entry.is_regular_file()) findings.push_back(fs::relative(entry, THINWIRE_FINDINGS));
  }
  std::ranges::sort(findings);
  return findings;
}

using FuzzFinding = Replay<std::string>;

TEST_P(FuzzFinding, NoLongerBreaksItsTarget) {
  const fs::path finding = GetParam();
  const auto* const target = std::ranges::find_if(
      fuzz::kTargets, [&](const fuzz::Target* it) { return finding.parent_path() == it->name; });
  ASSERT_NE(target, std::end(fuzz::kTargets)) << "its folder is named after no target";
  EXPECT_NO_THROW(run(**target, read_file(THINWIRE_FINDINGS / finding)));
}

INSTANTIATE_TEST_SUITE_P(Parsers, FuzzFinding, testing::ValuesIn(stored_findings()),
                         [](const auto& info) {
                           std::string name = info.param;
                           std::ranges::replace_if(
                               name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
                           return name;
                         });

}  // namespace
}  // namespace thinwire::test
