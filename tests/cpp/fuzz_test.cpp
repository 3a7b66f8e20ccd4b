// The fuzz targets without a fuzzer: on their seeds, and on every input that has ever broken one.

#include <filesystem>

#include "support.h"
#include "targets.h"

namespace thinwire::test {
namespace {

class FuzzTarget : public testing::TestWithParam<const fuzz::Target*> {
 protected:
  void TearDown() override { set_instruction_set(instruction_sets().front()); }

  static bool run(const std::string& input) {
    return GetParam()->run(fuzz::Input(bytes_of(input)));
  }
};

// Otherwise the fuzzer would only ever see the first check of its parser.
TEST_P(FuzzTarget, AcceptsItsSeeds) {
  for (const std::string& seed : GetParam()->seeds())
    EXPECT_TRUE(run(seed)) << testing::PrintToString(seed.substr(0, 100));
}

TEST_P(FuzzTarget, SurvivesItsFindings) {
  ASSERT_FALSE(std::filesystem::is_empty(THINWIRE_FINDINGS));
  const auto folder = std::filesystem::path(THINWIRE_FINDINGS) / GetParam()->name;
  std::error_code none_yet;
  for (const auto& finding : std::filesystem::directory_iterator(folder, none_yet))
    EXPECT_NO_THROW(run(read_file(finding.path()))) << finding.path();
}

INSTANTIATE_TEST_SUITE_P(Parsers, FuzzTarget, testing::ValuesIn(fuzz::kTargets),
                         [](const auto& info) { return std::string(info.param->name); });

}  // namespace
}  // namespace thinwire::test
