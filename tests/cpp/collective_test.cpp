// Results of the collectives, over simulated links that delay each message at random.

#include <algorithm>
#include <cmath>

#include "support.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

constexpr LinkModel kJitteryLinks{
    .latency = 1ms, .jitter = 5ms, .bytes_per_second = 1e7, .seed = 1};
const GroupOptions kSmallChunks{.chunk_bytes = 600};

Floats sum_in_rank_order(const std::vector<Floats>& data) {
  Floats sum = data[0];
  for (const Floats& values : std::span(data).subspan(1)) {
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += values[i];
  }
  return sum;
}

void all_reduce(Simulation& job, std::vector<Floats>& data, const Codec& codec,
                const ReduceOptions& options = {}) {
  job.run([&](Group& group) {
    return group.all_reduce_async({{data[group.rank()], codec, "x"}}, options);
  });
}

void expect_identical(const std::vector<Floats>& data) {
  for (const Floats& values : data) EXPECT_TRUE(same_bits(values, data[0]));
}

class AnySize : public testing::TestWithParam<int> {};

TEST_P(AnySize, ExactSumIsInRankOrder) {
  Simulation job(GetParam(), kSmallChunks, kJitteryLinks);
  for (const std::size_t count : {0, 1, 6, 255, 257, 10007}) {
    auto data = job.data(count);
    const Floats expected = sum_in_rank_order(data);
    all_reduce(job, data, "none");
    for (const Floats& values : data) EXPECT_TRUE(same_bits(values, expected)) << count;
  }
}

TEST_P(AnySize, LossyMeanIsCloseIdenticalAndIndependentOfChunks) {
  const std::vector<std::pair<const char*, double>> limits{
      {"fp16", 2e-7},
      {"bf16", 8e-6},
      {"int8", 2e-4},
      {"int4+ef", 0.04},
      {"eden2", 0.32},
      {"lossless", 1e-14},
      {"uniform8:block=4096", 1e-3},
      {"int4:block=32,rounding=stochastic+ef:bits=8", 0.05},
      {"topk:fraction=0.5,block=64", 0.25}};
  for (const auto& [codec, limit] : limits) {
    Simulation job(GetParam(), kSmallChunks, kJitteryLinks);
    Simulation other(GetParam());
    auto data = job.data(10007);
    auto other_data = data;
    Floats expected = sum_in_rank_order(data);
    for (float& value : expected) value /= static_cast<float>(GetParam());
    all_reduce(job, data, codec, {.op = ReduceOp::kMean});
    all_reduce(other, other_data, codec, {.op = ReduceOp::kMean});
    expect_identical(data);
    EXPECT_TRUE(same_bits(data[0], other_data[0])) << codec;
    EXPECT_LT(relative_squared_error(data[0], expected), limit) << codec;
  }
}

TEST_P(AnySize, BatchingTensorsDoesNotChangeTheirResults) {
  Simulation batched(GetParam(), kSmallChunks, kJitteryLinks);
  Simulation separate(GetParam());
  const std::vector<std::pair<Codec, std::size_t>> tensors{
      {"none", 3},    {"eden3", 3000},    {"int8", 0},  {"int4+ef", 777},
      {"none", 9000}, {"lossless", 5001}, {"topk", 99}, {"fp16", 1}};
  std::vector<std::vector<Floats>> data;
  data.reserve(tensors.size());
  for (const auto& tensor : tensors) data.push_back(batched.data(tensor.second, data.size()));
  auto expected = data;
  const auto part = [&](auto& values, std::size_t i, const Group& group) {
    return Part{values[i][group.rank()], tensors[i].first, std::to_string(i)};
  };
  batched.run([&](Group& group) {
    std::vector<Part> parts;
    for (std::size_t i = 0; i < tensors.size(); ++i) parts.push_back(part(data, i, group));
    return group.all_reduce_async(parts);
  });
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    separate.run([&](Group& group) { return group.all_reduce_async({part(expected, i, group)}); });
  }
  EXPECT_EQ(data, expected);
}

TEST_P(AnySize, BroadcastReachesEveryoneFromAnySource) {
  Simulation job(GetParam(), kSmallChunks, kJitteryLinks);
  for (int src = 0; src < GetParam(); ++src) {
    auto data = job.data(5003, src);
    const Floats sent = data[src];
    const Codec codec = src % 2 == 0 ? "none" : "eden4";
    job.run([&](Group& group) { return group.broadcast_async({data[group.rank()], codec}, src); });
    expect_identical(data);
    EXPECT_LE(relative_squared_error(data[0], sent), codec.exact() ? 0 : 0.013);
  }
}

TEST_P(AnySize, AllGatherStacksInRankOrder) {
  Simulation job(GetParam(), kSmallChunks, kJitteryLinks);
  const auto data = job.data(1001);
  Floats expected;
  for (const Floats& values : data) expected.insert(expected.end(), values.begin(), values.end());
  std::vector<Floats> out(GetParam(), Floats(expected.size()));
  for (const Codec& codec : {Codec("none"), Codec("int8")}) {
    job.run([&](Group& group) {
      return group.all_gather_async({{data[group.rank()], codec, "", out[group.rank()]}});
    });
    expect_identical(out);
    EXPECT_LE(relative_squared_error(out[0], expected), codec.exact() ? 0 : 1e-4);
  }
}

// All operations start at once, and each depends on an earlier operation's output or residual.
TEST_P(AnySize, OverlappingOperationsMatchSequentialOnes) {
  Simulation overlapped(GetParam(), kSmallChunks, kJitteryLinks);
  Simulation sequential(GetParam());
  constexpr int kRounds = 40;
  auto chained = overlapped.data(2000);
  auto chained_expected = chained;
  std::vector fresh(kRounds, overlapped.data(900, 1));
  auto fresh_expected = fresh;
  const ReduceOptions mean{.op = ReduceOp::kMean};
  for (int round = 0; round < kRounds; ++round) {
    const auto submit = [&](auto& first, auto& second) {
      return [&](Group& group) {
        group.all_reduce_async({{first[group.rank()], "eden4"}}, mean);
        group.broadcast_async({first[group.rank()], "int8"}, round % group.size());
        return group.all_reduce_async({{second[round][group.rank()], "int4+ef", "x"}});
      };
    };
    overlapped.start(submit(chained, fresh));
    sequential.run(submit(chained_expected, fresh_expected));
  }
  overlapped.run([](Group& group) { return group.barrier_async(); });
  EXPECT_EQ(chained, chained_expected);
  EXPECT_EQ(fresh, fresh_expected);
}

INSTANTIATE_TEST_SUITE_P(Ranks, AnySize, testing::Values(1, 2, 3, 4, 7));

TEST(Collectives, WorkOnAHundredRanks) {
  Simulation job(100, {}, kJitteryLinks);
  auto data = job.data(3000);
  const Floats expected = sum_in_rank_order(data);
  all_reduce(job, data, "none");
  for (const Floats& values : data) EXPECT_TRUE(same_bits(values, expected));
}

TEST(Collectives, BarrierWaitsForTheLastRank) {
  Simulation job(3);
  const Future first = job.ranks[0].barrier_async();
  job.ranks[1].barrier_async();
  job.loop->run_for(60s);
  EXPECT_FALSE(first.done());
  job.ranks[2].barrier();
  job.ranks[0].wait(first);
}

TEST(Collectives, TwoRanksQuantiseOnce) {
  Simulation job(2);
  auto data = job.data(1 << 16);
  const Floats expected = sum_in_rank_order(data);
  all_reduce(job, data, "eden2");
  EXPECT_NEAR(relative_squared_error(data[0], expected), 0.13, 0.007);
}

TEST(Collectives, RanksUseIndependentRandomSignsSoErrorsAverageOut) {
  Simulation job(8);
  std::vector data(8, normal(1 << 16, 1));
  const Floats expected = data[0];
  all_reduce(job, data, "eden2", {.op = ReduceOp::kMean, .reply_codec = "none"});
  // The owner of each shard adds its own values without quantising them.
  EXPECT_NEAR(relative_squared_error(data[0], expected), 0.132 * 7 / 64, 0.001);
}

TEST(FlowControl, ARankRunsOnlyAWindowAheadOfALatePeer) {
  Simulation job(2);
  auto data = job.data(1 << 21);
  const Future early = job.ranks[0].all_reduce_async({{data[0]}});
  job.loop->run_for(5s);
  const std::uint64_t ahead = job.ranks[0].stats().bytes_sent_to[1];
  EXPECT_GT(ahead, kUsualChunkBytes);
  EXPECT_LT(ahead, 6 * kUsualChunkBytes);
  job.ranks[1].all_reduce({data[1]});
  job.ranks[0].wait(early);
  expect_identical(data);
}

// The test measures simulated time, so the machine's load cannot affect it.
TEST(FlowControl, ALongLinkIsKeptFull) {
  constexpr double kRate = 12.5e6;
  constexpr std::size_t kCount = 1 << 22;
  Simulation job(2, {}, {.latency = 50ms, .bytes_per_second = kRate});
  auto data = job.data(kCount);
  all_reduce(job, data, "none");
  EXPECT_LT(std::chrono::duration<double>(job.loop->now()).count(), 4 * kCount / kRate + 0.2);
}

TEST(FlowControl, ConcurrentOperationsPayTheLatencyOnce) {
  Simulation job(3, {}, {.latency = 100ms});
  std::vector data(20, job.data(10));
  for (auto& values : data) {
    job.start([&](Group& group) { return group.all_reduce_async({{values[group.rank()]}}); });
  }
  job.run([](Group& group) { return group.barrier_async(); });
  EXPECT_EQ(job.loop->now(), 100ms);
}

}  // namespace
}  // namespace thinwire::test
