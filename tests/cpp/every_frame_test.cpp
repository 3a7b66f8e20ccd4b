// Injects a dropped connection, a killed rank and a frozen rank into every operation of a fixed
// group. Each fault is tried at every frame, both as the frame is sent and as it is received.

#include "fault_injection.h"
#include "scenarios.h"

namespace thinwire::test {
namespace {

using namespace std::literals;

// A copy of a rank's tensors and of everything that a checkpoint would hold.
struct RankSnapshot {
  explicit RankSnapshot(const Worker& worker)
      : x(worker.x), out(worker.out), state(worker.state()) {
    if (worker.is_push_sum) p = worker.window->p();
    if (worker.group.rank() == 0) file = read_file(worker.file);
  }

  Floats x;
  Floats out;
  StateDict state;
  std::string file;
  double p = 1;
};
using RankSnapshots = std::vector<RankSnapshot>;

RankSnapshots take_snapshots(const ScenarioJob& job) {
  return {job.workers.begin(), job.workers.end()};
}

void expect_success(const ScenarioJob& job) {
  for (const Worker& worker : job.workers) {
    if (worker.error) std::rethrow_exception(worker.error);
  }
}

// Runs the scenario once, then changes the inputs so that the next run differs from the first.
void warm_up(ScenarioJob& job) {
  job.run_scenario();
  expect_success(job);
  for (Worker& worker : job.workers) std::reverse(worker.x.begin(), worker.x.end());
  job.loop->run_for(20ms);
}

void expect_error_names_victim(const std::exception_ptr& error, const InjectedFault& fault) {
  try {
    std::rethrow_exception(error);
  } catch (const PeerLostError& loss) {
    EXPECT_TRUE(loss.rank() == fault.victim || loss.rank() == fault.dropped_peer) << loss.what();
  } catch (const std::exception& other) {
    ADD_FAILURE() << "no PeerLostError: " << other.what();
  }
}

// Each slot and copy of a window must be written completely or not at all. A write must succeed if
// the fault affected neither of its ends.
void expect_atomic_writes(int rank, const StateDict& state, const StateDict& before,
                          const StateDict& after, const InjectedFault& fault) {
  for (const auto& [name, record] : state.streams) {
    if (name == "own" || record == after.streams.at(name)) continue;
    const int peer = std::stoi(name.substr(name.find(' ')));
    EXPECT_EQ(record, before.streams.at(name)) << name;
    EXPECT_TRUE(peer == fault.victim || (rank == fault.victim && peer == fault.dropped_peer))
        << name;
  }
}

class AtEveryFrame : public testing::TestWithParam<std::size_t> {
 protected:
  const Scenario& scenario() const { return scenarios()[GetParam()]; }

  void check(const Worker& worker, const InjectedFault& fault, const RankSnapshot& before,
             const RankSnapshot& after) const {
    SCOPED_TRACE(testing::Message() << "rank " << worker.group.rank());
    const RankSnapshot now(worker);
    if (worker.error) expect_error_names_victim(worker.error, fault);
    const Duration waited = *worker.end_time - fault.time;
    // A failed split aborts its group, which blocks. Workers run one at a time here, so each rank's
    // close delays all the other ranks.
    const Duration close_delay = scenario().name == "split"sv ? 2s : 0s;
    const GroupOptions& options = worker.group.options();
    const Duration silence_timeout =
        fault.kind == FaultKind::kFreeze ? options.heartbeat_timeout.value_or(options.timeout) : 0s;
    EXPECT_LT(waited, std::max<Duration>(silence_timeout * 11 / 10, 1s) + close_delay);

    const RankSnapshot& expected = worker.error ? before : after;
    EXPECT_TRUE(worker.error || same_bits(now.out, after.out));
    EXPECT_TRUE(now.file == expected.file);
    if (scenario().pattern == Pattern::kPushSum) {
      // The rank keeps its own share, and every share whose arrival was not confirmed.
      const double kept = now.p / before.p;
      for (std::size_t i = 0; i < now.x.size(); ++i)
        ASSERT_NEAR(now.x[i], kept * before.x[i], 1e-6);
    } else {
      EXPECT_TRUE(same_bits(now.x, before.x));
    }
    if (worker.window) {
      expect_atomic_writes(worker.group.rank(), now.state, before.state, after.state, fault);
    } else {
      EXPECT_TRUE(now.state.streams == expected.state.streams);
    }
  }
};

TEST_P(AtEveryFrame, ARankSucceedsOrNamesTheLostRankAndKeepsItsState) {
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    ScenarioJob baseline(scenario(), seed);
    warm_up(baseline);
    const RankSnapshots before = take_snapshots(baseline);
    baseline.run_scenario();
    expect_success(baseline);
    const RankSnapshots after = take_snapshots(baseline);

    for (const FaultKind kind : kFaultKinds) {
      int failures = 0;
      for (int frames_before = 0; !HasFailure(); ++frames_before) {
        ScenarioJob job(scenario(), seed);
        warm_up(job);
        InjectedFault fault{kind, frames_before};
        fault.install_in(job);
        job.run_scenario();
        if (!fault.has_fired()) break;
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << fault);
        for (const Worker& worker : job.workers) {
          const int rank = worker.group.rank();
          failures += worker.error ? 1 : 0;
          if (!fault.has_stopped(rank)) check(worker, fault, before[rank], after[rank]);
        }
      }
      EXPECT_TRUE(failures > 0 || HasFailure());
    }
  }
}

// The test above shows that a failure leaves the state unchanged. Loading that earlier state into a
// new job is therefore the same as retrying after a failure.
TEST_P(AtEveryFrame, ARetryFromSavedStateMatchesAFaultFreeRun) {
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    ScenarioJob baseline(scenario(), seed);
    warm_up(baseline);
    const RankSnapshots before = take_snapshots(baseline);
    ScenarioJob retry(scenario(), seed);
    if (baseline.workers[0].store) {
      const ScratchFile file;
      baseline.workers[0].store->save(file.path);
      retry.run_on_workers([&](Worker& worker) { worker.store->load(file.path, worker.waiter()); });
    }
    for (Worker& worker : retry.workers) {
      std::ranges::copy(before[worker.group.rank()].x, worker.x.begin());
      worker.load(before[worker.group.rank()].state);
    }
    for (ScenarioJob* job : {&baseline, &retry}) {
      job->run_scenario();
      expect_success(*job);
    }
    for (const Worker& worker : retry.workers) {
      const RankSnapshot got(worker);
      const RankSnapshot expected(baseline.workers[worker.group.rank()]);
      EXPECT_TRUE(same_bits(got.x, expected.x) && same_bits(got.out, expected.out));
      EXPECT_TRUE(got.state.streams == expected.state.streams && got.file == expected.file);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, AtEveryFrame, testing::Range<std::size_t>(0, scenarios().size()),
                         [](const auto& info) {
                           return std::string(scenarios()[info.param].name);
                         });

}  // namespace
}  // namespace thinwire::test
