// Tests the cost model's forecasts, and the codecs that it chooses for "auto".

#include <set>

#include "support.h"

namespace thinwire::test {
namespace {

constexpr std::size_t kCount = 1 << 18;
constexpr double kMegabit = 1e6 / 8;

CostModel model_for_link(double megabits, int ranks = 2) {
  return {.ranks = ranks, .hosts = ranks, .bytes_per_second = megabits * kMegabit};
}

// Returns 12 tensors of 1 MiB, which become ready 10 ms apart.
std::vector<Load> backward_pass_loads(const Codec& codec = "auto") {
  std::vector<Load> loads;
  for (int left = 12; left > 0; --left)
    loads.push_back({kCount, DType::kFloat32, codec, 0.01 * left});
  return loads;
}

std::set<std::string> codec_names_in(const std::vector<Load>& loads) {
  std::set<std::string> names;
  for (const Load& load : loads) names.insert(load.codec.name());
  return names;
}

double total_error(const CostModel& model, const std::vector<Load>& loads) {
  double sum = 0;
  for (const Load& load : loads) sum += model.error(load.codec);
  return sum;
}

using Names = std::set<std::string>;

TEST(CostModel, PredictsTheErrorOfRealAllReduces) {
  for (const int size : {2, 5}) {
    for (const Codec& codec : CostModel::candidates()) {
      Simulation job(size);
      std::vector<Floats> values = job.data(1 << 15);
      std::vector<double> sum(values[0].size());
      for (const Floats& own : values) {
        for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += own[i];
      }
      job.run([&](Group& group) {
        return group.all_reduce_async({{values[group.rank()], codec}});
      });
      // The second encoding also distorts the first encoding's error, which the model ignores.
      const double expected = model_for_link(1, size).error(codec);
      const double tolerance = codec.name() == "eden1" ? 0.3 : 0.1;
      EXPECT_NEAR(relative_squared_error(values[0], sum), expected, tolerance * expected + 1e-12)
          << codec.name() << " on " << size;
    }
  }
}

TEST(CostModel, ForecastsASimulatedLink) {
  for (const char* codec : {"none", "int8", "eden2"}) {
    Simulation job(2, {}, {.bytes_per_second = 100 * kMegabit});
    std::vector<Floats> values = job.data(4 * kCount);
    job.run([&](Group& group) { return group.all_reduce_async({{values[group.rank()], codec}}); });
    const double seconds = std::chrono::duration<double>(job.loop->now()).count();
    const Load load{4 * kCount, DType::kFloat32, codec};
    EXPECT_NEAR(model_for_link(100).forecast({&load, 1}).total(), seconds, 0.02 * seconds) << codec;
  }
}

TEST(CostModel, CountsOnlyTimeThatComputeDoesNotOverlap) {
  CostModel model{.bytes_per_second = 4.0 * kCount / 0.015, .latency = 0.002};
  // The first tensor is ready 120 ms before compute ends, and sending all tensors takes 180 ms.
  EXPECT_NEAR(model.forecast(backward_pass_loads("none")).wait, 0.062, 1e-9);
  EXPECT_EQ(model.forecast(backward_pass_loads("bf16")).wait, 0);
  model.scatters = true;
  EXPECT_EQ(model.forecast(backward_pass_loads("none")).wait, 0);
}

TEST(CostModel, ASlowerLinkNeverGetsALessLossyPlan) {
  double before = 0;
  for (const double megabits : {1e5, 1e4, 2000.0, 800.0, 400.0, 200.0, 100.0, 50.0, 10.0}) {
    const CostModel model = model_for_link(megabits);
    const double error = total_error(model, model.choose(backward_pass_loads(), 0.2));
    EXPECT_GE(error, before) << megabits;
    before = error;
  }
  EXPECT_EQ(codec_names_in(model_for_link(1e4).choose(backward_pass_loads(), 0.2)), Names{"none"});
  EXPECT_EQ(codec_names_in(model_for_link(10).choose(backward_pass_loads(), 0.2)), Names{"eden2"});
}

TEST(CostModel, ComesCloseToTheBestSingleCodecWithNoMoreError) {
  for (const double megabits : {2000.0, 500.0, 220.0, 100.0, 70.0, 5.0}) {
    const CostModel model = model_for_link(megabits);
    const auto step_time = [&](const auto& loads) { return 0.2 + model.forecast(loads).total(); };
    const std::vector<Load> chosen = model.choose(backward_pass_loads(), 0.2);
    EXPECT_LE(step_time(chosen), 1.0201 * step_time(backward_pass_loads("eden2"))) << megabits;
    for (const Codec& codec : CostModel::candidates()) {
      if (step_time(backward_pass_loads(codec)) > step_time(chosen)) continue;
      EXPECT_LE(total_error(model, chosen), total_error(model, backward_pass_loads(codec)) + 1e-12)
          << megabits;
    }
  }
}

TEST(CostModel, CompressesATensorWithoutOverlapMost) {
  std::vector<Load> loads = backward_pass_loads();
  loads.push_back({40 * kCount, DType::kFloat32, "auto", 0});  // An embedding.
  const std::vector<Load> chosen = model_for_link(1000).choose(loads, 0.2);
  EXPECT_EQ(chosen.front().codec.name(), "none");
  EXPECT_EQ(chosen.back().codec.name(), "eden2");
}

TEST(CostModel, LeavesOutCodecsThatAreSlowerThanTheLink) {
  CostModel model = model_for_link(400);
  for (const Codec& codec : CostModel::candidates()) model.coding[codec.name()] = 1e-6;
  model.coding["none"] = 0;
  EXPECT_EQ(codec_names_in(model.choose(backward_pass_loads(), 0.2)), Names{"none"});
  model.coding["eden4"] = 1e-9;
  EXPECT_TRUE(codec_names_in(model.choose(backward_pass_loads(), 0.2)).contains("eden4"));
}

TEST(CostModel, SpendsASharedBudgetOnTheLeastSensitiveLoads) {
  const CostModel model = model_for_link(1);
  std::vector<Load> loads = backward_pass_loads();
  loads[5].sensitivity = 50;
  loads[6] = {20 * kCount, DType::kFloat32, "auto:error=0.15"};  // It has a budget of its own.
  const std::vector<Load> chosen = model.choose(loads, 0.2, 0.01);
  EXPECT_EQ(chosen[5].codec.name(), "int8");
  EXPECT_EQ(chosen[6].codec.name(), "eden2");
  double sum = 0;
  for (std::size_t i = 0; i < chosen.size(); ++i)
    sum += i == 6 ? 0 : model.error(chosen[i].codec) * loads[i].sensitivity;
  EXPECT_LE(sum / 11, 0.01);
  EXPECT_GT(sum / 11, 0.008);
  EXPECT_EQ(codec_names_in(model.choose(backward_pass_loads(), 0.2, 0)), Names{"none"});

  // The share that a large, sensitive load leaves unused does not make the others much lossier.
  loads = backward_pass_loads();
  loads[0].count *= 20;
  loads[0].sensitivity = 50;
  EXPECT_EQ(codec_names_in(model.choose(loads, 0.2, 0.01)), (Names{"int8", "eden4"}));
}

TEST(CostModel, CountsTheBytesAndTheErrorOfSampledRows) {
  const CostModel model = model_for_link(1);
  const Load whole{kCount, DType::kFloat32, "eden4"};
  Load load = whole;
  load.sampled = {{"eden4", 0.25}};
  EXPECT_EQ(model.bytes_sent(load), model.bytes_sent(whole) / 4);
  load.codec = "auto";
  EXPECT_EQ(model.choose({load}, 0.2, 0.015)[0].codec.name(), "int8");
  EXPECT_EQ(model.choose({load}, 0.2, 0.02)[0].codec.name(), "eden4");
}

TEST(CostModel, RespectsErrorBudgetsAndFixedCodecs) {
  std::vector<Load> loads = backward_pass_loads();
  loads[0].codec = "auto:error=0";
  loads[1].codec = "auto:error=0.01";
  loads[2] = {20 * kCount, DType::kFloat32, "auto:error=1"};
  loads[3].codec = "int4+ef";
  loads[4].dtype = DType::kInt32;
  const std::vector<Load> chosen = model_for_link(1).choose(loads, 0.2);
  const char* expected[] = {"none", "eden4", "eden1", "int4+ef", "none"};
  for (std::size_t i = 0; i < std::size(expected); ++i)
    EXPECT_EQ(chosen[i].codec.name(), expected[i]);
  // With more than two ranks, an all-reduce encodes the sum again. A reduce-scatter does not.
  CostModel many = model_for_link(1, 8);
  EXPECT_EQ(codec_names_in(many.choose(backward_pass_loads(), 0.2)), Names{"eden3"});
  many.scatters = true;
  EXPECT_EQ(codec_names_in(many.choose(backward_pass_loads(), 0.2)), Names{"eden2"});
}

TEST(CostModel, RejectsInvalidArguments) {
  using InvalidArgument = std::invalid_argument;
  EXPECT_CONTAINS(message_of<InvalidArgument>([] { CostModel().choose(backward_pass_loads(), 1); }),
                  "above zero");
  EXPECT_CONTAINS(
      message_of<InvalidArgument>([] { model_for_link(1).forecast(backward_pass_loads()); }),
      "choose a codec");
  EXPECT_CONTAINS(message_of<InvalidArgument>([] { model_for_link(1).error("sign"); }),
                  "not among");
  EXPECT_CONTAINS(message_of<InvalidArgument>([] { Codec("auto+ef"); }), "need no feedback");
  EXPECT_CONTAINS(message_of<InvalidArgument>([] { Codec("auto:error=-1"); }), "0 or more");
  EXPECT_TRUE(model_for_link(1).choose({}, 1).empty());
}

TEST(CostModel, IsNeverMateriallySlowerThanExactOrFp16) {
  for (const double megabits : {100.0, 1e3, 1e4, 2.5e4}) {
    CostModel model = model_for_link(megabits);
    model.work_per_byte = 5e-10;
    for (const Codec& codec : CostModel::candidates()) model.coding[codec.name()] = 2e-9;
    model.coding["none"] = 0;
    model.coding["fp16"] = model.coding["bf16"] = 5e-10;
    const auto step_time = [&](const auto& loads) { return 0.2 + model.forecast(loads).total(); };
    const double chosen = step_time(model.choose(backward_pass_loads(), 0.2));
    for (const char* fixed : {"none", "fp16"})
      EXPECT_LE(chosen, 1.03 * step_time(backward_pass_loads(fixed)))
          << fixed << " at " << megabits;
  }
}

}  // namespace
}  // namespace thinwire::test
