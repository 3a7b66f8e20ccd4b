// Rounds in lockstep among 64 peers, as training in a swarm runs them.

#include <numeric>
#include <set>

#include "fault_injection.h"
#include "swarm_support.h"

namespace thinwire::test {
namespace {

constexpr HostModel kLink{.latency = 10ms, .bytes_per_second = 12.5e6};
constexpr std::size_t kManyPeers = 64;
constexpr std::size_t kNoteBytes = 192;

// Peers that each have a version, which they report and advance.
struct LockstepSwarm : SimulatedSwarm {
  LockstepSwarm(std::size_t count, unsigned seed)
      : SimulatedSwarm(static_cast<int>(count), kLink, seed), versions(count) {
    for (std::size_t peer = 0; peer < count; ++peer) {
      peers[peer].offer_state("run", [](const DeliverSnapshot& deliver) { deliver({}, "none"); });
      live.insert(peer);
    }
    loop->run_for(2s);
  }

  ~LockstepSwarm() { *frame_hook = nullptr; }

  // Returns the reports of the peers whose round did not fail.
  std::map<std::size_t, RoundReport> run_round(std::size_t part_bytes) {
    std::map<std::size_t, Round> rounds;
    for (const std::size_t peer : live) {
      rounds.emplace(peer, start(peer, {.key = "run",
                                        .matchmaking_time = 10s,
                                        .timeout = 30s,
                                        .part_bytes = part_bytes,
                                        .note = std::string(kNoteBytes, 'n'),
                                        .version = versions[peer]}));
    }
    std::map<std::size_t, RoundReport> reports;
    for (const auto& [peer, round] : rounds) {
      try {
        const RoundReport& report = reports.emplace(peer, wait(round)).first->second;
        versions[peer] = report.version.value_or(versions[peer]);
      } catch (const Error&) {
        EXPECT_TRUE(same_bits(data[peer], inputs[peer]));
      }
    }
    for (const std::size_t peer : live) peers[peer].report_progress("run", {versions[peer]});
    return reports;
  }

  std::vector<double> bytes_sent() {
    std::vector<double> bytes;
    for (Swarm& peer : peers) bytes.push_back(static_cast<double>(wait(peer.stats()).bytes_sent));
    return bytes;
  }

  // Makes the frame hook also note which peer has each end of a connection.
  void record_owners() {
    *frame_hook = [this, hook = *frame_hook](const FrameInterceptor::Event& event) {
      owners[event.peer] = event.interceptor.owner();
      hook(event);
    };
  }

  // Returns the peer at the other end of a connection, or -1. The simulation numbers ends in pairs.
  int other_end(int connection) const {
    const auto found = owners.find(connection ^ 1);
    return found == owners.end() ? -1 : found->second;
  }

  std::map<int, int> owners;
  std::vector<Version> versions;
  std::set<std::size_t> live;
};

// What each peer sends in a second with one round of 2 MiB, which is a third of its link's time.
std::vector<double> traffic_of(std::size_t count) {
  constexpr std::size_t kBytes = std::size_t{2} << 20;
  LockstepSwarm swarm(count, 0);
  swarm.fill(kBytes / sizeof(float));
  std::vector<double> before;
  for (int round = 0; round < 2; ++round) {  // The first round opens the connections.
    before = swarm.bytes_sent();
    const Duration next = swarm.loop->now() + 1s;
    EXPECT_EQ(swarm.run_round(kBytes / (2 * count)).size(), count);
    swarm.loop->run_for(std::max(next - swarm.loop->now(), Duration()));
  }
  std::vector<double> bytes = swarm.bytes_sent();
  std::ranges::transform(bytes, before, bytes.begin(), std::minus());
  return bytes;
}

TEST(SwarmAtScale, NoPeerSendsOverTwiceWhatOneOfEightDoes) {
  const std::vector<double> few = traffic_of(8);
  const std::vector<double> many = traffic_of(kManyPeers);
  const auto mean = [](const std::vector<double>& values) {
    return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
  };
  RecordProperty("mean_ratio", std::to_string(mean(many) / mean(few)));
  RecordProperty("max_ratio", std::to_string(std::ranges::max(many) / std::ranges::max(few)));
  EXPECT_LE(std::ranges::max(many), 2 * std::ranges::max(few));
}

class SwarmAtScaleFault : public testing::TestWithParam<FaultKind> {};

// A round has some 50,000 frames, so each seed puts faults at a few of them, from the first few
// hundred, which are the matchmaking, to the verdicts.
TEST_P(SwarmAtScaleFault, GivesEachRoundOneResult) {
  constexpr std::size_t kPartBytes = 64;
  for (unsigned seed = 0; seed < seed_count() && !HasFailure(); ++seed) {
    LockstepSwarm swarm(kManyPeers, seed);
    swarm.fill(kManyPeers * kPartBytes / sizeof(float));
    swarm.run_round(kPartBytes);
    int frames = 0;
    *swarm.frame_hook = [&frames](const auto&) { ++frames; };
    swarm.record_owners();
    swarm.run_round(kPartBytes);

    std::mt19937 random(seed);
    for (const double stage : {0.005, 0.3, 0.6, 0.85}) {
      InjectedFault fault{GetParam(), std::uniform_int_distribution(
                                          static_cast<int>(frames * std::max(stage - 0.3, 0.0)),
                                          static_cast<int>(frames * stage))(random)};
      fault.install_in(swarm);
      swarm.record_owners();
      swarm.fill(swarm.data[0].size(), fault.frames_before);
      const auto reports = swarm.run_round(kPartBytes);
      *swarm.frame_hook = nullptr;
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << fault);
      ASSERT_TRUE(fault.has_fired());

      if (fault.has_stopped(fault.victim)) swarm.live.erase(fault.victim);
      const std::size_t first = *std::ranges::max_element(
          swarm.live, {}, [&](std::size_t peer) { return swarm.versions[peer]; });
      ASSERT_TRUE(reports.contains(first));
      EXPECT_LT(relative_squared_error(swarm.data[first], swarm.mean_of(reports.at(first))), 1e-12);
      for (const std::size_t peer : swarm.live) {
        if (reports.contains(peer) && !reports.at(peer).behind) {
          EXPECT_EQ(swarm.versions[peer], swarm.versions[first]) << "peer " << peer;
          EXPECT_TRUE(same_bits(swarm.data[peer], swarm.data[first]));
        } else {
          // The two ends of a dropped connection may have been left behind, and would catch up.
          EXPECT_TRUE(std::cmp_equal(peer, fault.victim) ||
                      std::cmp_equal(peer, swarm.other_end(fault.dropped_peer)))
              << "peer " << peer;
          swarm.versions[peer] = swarm.versions[first];
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Faults, SwarmAtScaleFault, testing::ValuesIn(kFaultKinds),
                         [](const auto& info) { return name_of(info.param); });

}  // namespace
}  // namespace thinwire::test
