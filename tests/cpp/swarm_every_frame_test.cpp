// Injects a fault at each frame of each swarm operation, as every_frame_test.cpp does for a fixed
// group. In a swarm, the survivors must still succeed.

#include "fault_injection.h"
#include "swarm_scenarios.h"

namespace thinwire::test {
namespace {

void check_rounds(SwarmScenarioJob& job, const InjectedFault& fault,
                  const std::vector<StateDict>& states) {
  std::map<std::uint64_t, Floats> results;
  for (std::size_t peer = 0; peer < SwarmScenarioJob::kPeers; ++peer) {
    SCOPED_TRACE(testing::Message() << "peer " << peer);
    const auto state = job.peers[peer].state_dict("x").streams;
    try {
      const RoundReport report = job.wait(job.rounds[peer]);
      EXPECT_LT(relative_squared_error(job.data[peer], job.mean_of(report)),
                job.scenario == SwarmScenario::kRound ? 1e-13 : 0.05);
      EXPECT_TRUE(state == states[peer].streams);
      if (fault.has_stopped(static_cast<int>(peer))) continue;
      EXPECT_TRUE(
          same_bits(job.data[peer], results.try_emplace(report.id, job.data[peer]).first->second));
    } catch (const Error& error) {
      // One end of a dropped connection may find that the others have gone on without it.
      EXPECT_TRUE(fault.has_stopped(static_cast<int>(peer)) || fault.kind == FaultKind::kDrop)
          << error.what();
      EXPECT_TRUE(same_bits(job.data[peer], job.inputs[peer]) && state.empty());
    }
  }
  EXPECT_TRUE(results.size() == 1 || fault.kind == FaultKind::kDrop);
  EXPECT_FALSE(results.empty());
}

void check_last_peer(SwarmScenarioJob& job, const InjectedFault& fault) {
  if (job.download) {
    const Download download = job.wait(*job.download);
    ASSERT_TRUE(download.snapshot.has_value()) << testing::PrintToString(download.failures);
    Floats values(job.state.size());
    decode(download.snapshot->tensors().at(0), values);
    EXPECT_TRUE(same_bits(values, job.state));
  } else if (job.stored) {
    EXPECT_TRUE(job.wait(*job.stored));
    EXPECT_EQ(job.wait(job.peers[fault.has_stopped(1) ? 2 : 1].get("key")).values["subkey"],
              "value");
  } else {
    job.wait(job.peers.back().joined());
  }
}

// After any fault, the survivors' next round must include exactly the survivors.
void check_next_round(SwarmScenarioJob& job, const InjectedFault& fault) {
  job.loop->run_for(5s);
  job.fill(100, 1);
  std::map<std::size_t, SwarmScenarioJob::Round> rounds;
  for (std::size_t peer = 0; peer < SwarmScenarioJob::kPeers; ++peer) {
    if (!fault.has_stopped(static_cast<int>(peer))) rounds.emplace(peer, job.start(peer));
  }
  for (const auto& [peer, round] : rounds) {
    const RoundReport report = job.wait(round);
    EXPECT_EQ(report.members.size(), rounds.size());
    EXPECT_LT(relative_squared_error(job.data[peer], job.mean_of(report)), 1e-13);
  }
}

class SwarmAtEveryFrame : public testing::TestWithParam<std::tuple<int, FaultKind>> {};

TEST_P(SwarmAtEveryFrame, SurvivorsSucceedAndGoOnTogether) {
  const auto scenario = static_cast<SwarmScenario>(std::get<0>(GetParam()));
  // A swarm operation has hundreds of frames, so a run with one seed tests only a sample.
  const int stride = seed_count() == 1 && scenario != SwarmScenario::kJoin ? 11 : 1;
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    SwarmScenarioJob baseline(scenario, seed);
    baseline.run_scenario();
    std::vector<StateDict> states;
    for (const Swarm& peer : baseline.peers) states.push_back(peer.state_dict("x"));

    for (int frames_before = 0; !HasFailure(); frames_before += stride) {
      SwarmScenarioJob job(scenario, seed);
      InjectedFault fault{std::get<1>(GetParam()), frames_before};
      fault.install_in(job);
      job.run_scenario();
      if (!fault.has_fired()) {
        EXPECT_GT(frames_before, 10);
        break;
      }
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << fault);
      if (!job.rounds.empty()) {
        check_rounds(job, fault, states);
      } else if (!fault.has_stopped(SwarmScenarioJob::kLast)) {
        EXPECT_NO_THROW(check_last_peer(job, fault));
      }
      EXPECT_NO_THROW(check_next_round(job, fault));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, SwarmAtEveryFrame,
                         testing::Combine(testing::Range<int>(0, std::size(kSwarmScenarioNames)),
                                          testing::ValuesIn(kFaultKinds)),
                         [](const auto& info) {
                           return std::string(kSwarmScenarioNames[std::get<0>(info.param)]) + "_" +
                                  name_of(std::get<1>(info.param));
                         });

}  // namespace
}  // namespace thinwire::test
