// "lowrank" in simulated time. Its arithmetic is checked against NumPy, in the Python tests.

#include "support.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kRows = 50;
constexpr std::int64_t kColumns = 70;

TensorView matrix(Floats& values) { return {values.data(), DType::kFloat32, {kRows, kColumns}}; }

// Two steps of one operation with three matrices and a vector.
std::vector<Floats> batched(int size, const GroupOptions& options, const LinkModel& links) {
  Simulation job(size, options, links);
  std::vector<std::vector<Floats>> tensors;
  for (unsigned step = 0; step < 2; ++step) {
    tensors = {job.data(kRows * kColumns, step), job.data(kRows * kColumns, step + 2),
               job.data(kRows * kColumns, step + 4), job.data(99, step)};
    job.run([&](Group& group) {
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

TEST(LowRank, NeitherChunksNorTimingChangeAResult) {
  for (const int size : {2, 5, 33}) {
    const LinkModel uneven{.latency = 1ms, .jitter = 5ms, .bytes_per_second = 1e6, .seed = 3};
    EXPECT_EQ(batched(size, {}, {}), batched(size, {.chunk_bytes = 100}, uneven));
  }
}

TEST(LowRank, AMatrixGetsTheSameAloneAsInABatch) {
  Simulation job(5);
  std::vector<Floats> values;
  for (unsigned step = 0; step < 2; ++step) {
    values = job.data(kRows * kColumns, step);
    job.run([&](Group& group) {
      return group.all_reduce_async({{matrix(values[group.rank()]), "lowrank:rank=3", "a"}});
    });
  }
  EXPECT_EQ(values[0], batched(5, {}, {})[0]);
}

TEST(LowRank, OperationsShareTheirTrips) {
  constexpr int kOperations = 20;
  Simulation job(2, {}, {.latency = 50ms});
  std::vector<std::vector<Floats>> values(kOperations, job.data(kRows * kColumns));
  std::vector<Future> last;
  for (int number = 0; number < kOperations; ++number) {
    last = job.start([&](Group& group) {
      const TensorView x = matrix(values[number][group.rank()]);
      return group.all_reduce_async({{x, "lowrank:rank=2", std::to_string(number)}});
    });
  }
  job.ranks[0].wait(last[0]);
  EXPECT_GE(job.loop->now(), 100ms);
  EXPECT_LT(job.loop->now(), 150ms);
  job.ranks[1].wait(last[1]);  // Before its tensors go.
}

TEST(LowRank, AnEncoderKeepsWhatItHasNotSent) {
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
