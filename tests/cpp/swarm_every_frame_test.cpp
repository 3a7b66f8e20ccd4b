// Injects a fault at each frame of each swarm operation, as every_frame_test.cpp does for a fixed
// group. In a swarm, the survivors must still succeed.

#include "strike.h"
#include "swarm_scenes.h"

namespace thinwire::test {
namespace {

void check_rounds(SwarmJob& job, const Strike& strike, const std::vector<StateDict>& states) {
  std::map<std::uint64_t, Floats> results;
  for (std::size_t peer = 0; peer < SwarmJob::kPeers; ++peer) {
    SCOPED_TRACE(testing::Message() << "peer " << peer);
    const auto state = job.peers[peer].state_dict("x").streams;
    try {
      const RoundReport report = job.wait(job.rounds[peer]);
      EXPECT_LT(relative_squared_error(job.data[peer], job.mean_of(report)),
                job.scene == SwarmScene::kRound ? 1e-13 : 0.05);
      EXPECT_TRUE(state == states[peer].streams);
      if (strike.took(static_cast<int>(peer))) continue;
      EXPECT_TRUE(
          same_bits(job.data[peer], results.try_emplace(report.id, job.data[peer]).first->second));
    } catch (const Error& error) {
      // One end of a dropped connection may find that the others have gone on without it.
      EXPECT_TRUE(strike.took(static_cast<int>(peer)) || strike.blow == Blow::kDrop)
          << error.what();
      EXPECT_TRUE(same_bits(job.data[peer], job.inputs[peer]) && state.empty());
    }
  }
  EXPECT_TRUE(results.size() == 1 || strike.blow == Blow::kDrop);
  EXPECT_FALSE(results.empty());
}

void check_last_peer(SwarmJob& job, const Strike& strike) {
  if (job.download) {
    const Download download = job.wait(*job.download);
    ASSERT_TRUE(download.snapshot.has_value()) << testing::PrintToString(download.failures);
    Floats values(job.state.size());
    decode(download.snapshot->tensors().at(0), values);
    EXPECT_TRUE(same_bits(values, job.state));
  } else if (job.stored) {
    EXPECT_TRUE(job.wait(*job.stored));
    EXPECT_EQ(job.wait(job.peers[strike.took(1) ? 2 : 1].get("key")).values["subkey"], "value");
  } else {
    job.wait(job.peers.back().joined());
  }
}

// After any fault, the survivors' next round must include exactly the survivors.
void check_next_round(SwarmJob& job, const Strike& strike) {
  job.loop->run_for(5s);
  job.fill(100, 1);
  std::map<std::size_t, SwarmJob::Round> rounds;
  for (std::size_t peer = 0; peer < SwarmJob::kPeers; ++peer) {
    if (!strike.took(static_cast<int>(peer))) rounds.emplace(peer, job.start(peer));
  }
  for (const auto& [peer, round] : rounds) {
    const RoundReport report = job.wait(round);
    EXPECT_EQ(report.members.size(), rounds.size());
    EXPECT_LT(relative_squared_error(job.data[peer], job.mean_of(report)), 1e-13);
  }
}

class SwarmAtEveryFrame : public testing::TestWithParam<std::tuple<int, Blow>> {};

TEST_P(SwarmAtEveryFrame, SurvivorsSucceedAndGoOnTogether) {
  const auto scene = static_cast<SwarmScene>(std::get<0>(GetParam()));
  // A swarm operation has hundreds of frames, so a run with one seed tests only a sample.
  const int stride = seed_count() == 1 && scene != SwarmScene::kJoin ? 11 : 1;
  for (unsigned seed = 0; seed < seed_count(); ++seed) {
    SwarmJob undisturbed(scene, seed);
    undisturbed.play();
    std::vector<StateDict> states;
    for (const Swarm& peer : undisturbed.peers) states.push_back(peer.state_dict("x"));

    for (int passages = 0; !HasFailure(); passages += stride) {
      SwarmJob job(scene, seed);
      Strike strike{std::get<1>(GetParam()), passages};
      strike.aim_at(job);
      job.play();
      if (!strike.landed()) {
        EXPECT_GT(passages, 10);
        break;
      }
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << strike);
      if (!job.rounds.empty()) {
        check_rounds(job, strike, states);
      } else if (!strike.took(SwarmJob::kLast)) {
        EXPECT_NO_THROW(check_last_peer(job, strike));
      }
      EXPECT_NO_THROW(check_next_round(job, strike));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, SwarmAtEveryFrame,
                         testing::Combine(testing::Range<int>(0, std::size(kSwarmScenes)),
                                          testing::ValuesIn(kBlows)),
                         [](const auto& info) {
                           return std::string(kSwarmScenes[std::get<0>(info.param)]) + "_" +
                                  name_of(std::get<1>(info.param));
                         });

}  // namespace
}  // namespace thinwire::test
