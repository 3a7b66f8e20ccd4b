// Tests "lowrank" in simulated time. The Python tests check its arithmetic against NumPy.

#include "support.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kRows = 50;
constexpr std::int64_t kColumns = 70;

TensorView matrix(Floats& values) { return {values.data(), DType::kFloat32, {kRows, kColumns}}; }

// Runs two steps of an all-reduce of three matrices and a vector. Checks that all ranks agree, and
// returns the second step's results.
std::vector<Floats> reduce_batch(int world_size, const GroupOptions& options,
                                 const LinkModel& links) {
  Simulation simulation(world_size, options, links);
  std::vector<std::vector<Floats>> tensors;
  for (unsigned step = 0; step < 2; ++step) {
    tensors = {simulation.data(kRows * kColumns, step), simulation.data(kRows * kColumns, step + 2),
               simulation.data(kRows * kColumns, step + 4), simulation.data(99, step)};
    simulation.run([&](Group& group) {
      const int rank = group.rank();
      return group.all_reduce_async({{matrix(tensors[0][rank]), "lowrank:rank=3", "a"},
                                     {matrix(tensors[1][rank]), "int8"},
                                     {matrix(tensors[2][rank]), "lowrank:factors=int8", "c"},
                                     {tensors[3][rank], "lowrank", "d"}});
    });
  }
  std::vector<Floats> results;
  results.reserve(tensors.size());
  for (const auto& by_rank : tensors) {
    for (const Floats& result : by_rank) EXPECT_TRUE(same_bits(result, by_rank[0]));
    results.push_back(by_rank[0]);
  }
  return results;
}

TEST(LowRank, ResultsDoNotDependOnChunkSizeOrTiming) {
  for (const int world_size : {2, 5, 33}) {
    const LinkModel uneven{.latency = 1ms, .jitter = 5ms, .bytes_per_second = 1e6, .seed = 3};
    EXPECT_EQ(reduce_batch(world_size, {}, {}),
              reduce_batch(world_size, {.chunk_bytes = 100}, uneven));
  }
}

TEST(LowRank, AMatrixHasTheSameResultAloneAndInABatch) {
  Simulation simulation(5);
  std::vector<Floats> values;
  for (unsigned step = 0; step < 2; ++step) {
    values = simulation.data(kRows * kColumns, step);
    simulation.run([&](Group& group) {
      return group.all_reduce_async({{matrix(values[group.rank()]), "lowrank:rank=3", "a"}});
    });
  }
  EXPECT_EQ(values[0], reduce_batch(5, {}, {})[0]);
}

TEST(LowRank, ConcurrentOperationsOverlapTheirLatency) {
  constexpr int kOperations = 20;
  Simulation simulation(2, {}, {.latency = 50ms});
  std::vector<std::vector<Floats>> values(kOperations, simulation.data(kRows * kColumns));
  std::vector<Future> last;
  for (int number = 0; number < kOperations; ++number) {
    last = simulation.start([&](Group& group) {
      const TensorView x = matrix(values[number][group.rank()]);
      return group.all_reduce_async({{x, "lowrank:rank=2", std::to_string(number)}});
    });
  }
  simulation.ranks[0].wait(last[0]);
  EXPECT_GE(simulation.loop->now(), 100ms);
  EXPECT_LT(simulation.loop->now(), 150ms);
  simulation.ranks[1].wait(last[1]);  // Rank 1 must finish before its tensors are freed.
}

TEST(LowRank, AnEncodersResidualIsTheInputMinusTheDecodedOutput) {
  Floats x = normal(kRows * kColumns, 0);
  Floats y(x.size());
  Encoder encoder("lowrank:rank=4");
  decode(encoder.encode(matrix(x)), matrix(y));
  const Floats residual = encoder.residual();
  for (std::size_t i = 0; i < x.size(); ++i) ASSERT_EQ(residual.at(i), x[i] - y[i]);
  EXPECT_LT(relative_squared_error(y, x), 0.9);
  encoder.reset();
  EXPECT_TRUE(encoder.residual().empty());
}

}  // namespace
}  // namespace thinwire::test
