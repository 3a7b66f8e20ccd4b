// Matchmaking, shares and rounds when nothing fails.

#include <gmock/gmock.h>

#include <set>

#include "swarm/shares.h"
#include "swarm_support.h"

namespace thinwire::test {
namespace {

using p2p::balance_shares;
using testing::ElementsAre;
constexpr auto kUnknown = std::nullopt;

TEST(Shares, FollowBandwidth) {
  EXPECT_THAT(balance_shares(60, {0.25, 0.25, 0.25, 0.25}), ElementsAre(15, 15, 15, 15));
  EXPECT_THAT(balance_shares(60, {0.55, 0.44, 0.40}), ElementsAre(35, 16, 9));
  EXPECT_THAT(balance_shares(100, {0, 0, 0, kUnknown, kUnknown}), ElementsAre(0, 0, 0, 50, 50));
  EXPECT_THAT(balance_shares(1024, {0.3, 0.5, 0.9}), ElementsAre(0, 73, 951));
  EXPECT_THAT(balance_shares(10, {1, 9}), ElementsAre(5, 5));
  EXPECT_THAT(balance_shares(0, {1, 1, 1}), ElementsAre(0, 0, 0));
  EXPECT_THROW(balance_shares(10, {0, 0}), std::invalid_argument);
  EXPECT_THROW(balance_shares(10, {1, -1}), std::invalid_argument);
}

TEST(Shares, AreNoSlowerThanAnySplitOnAGrid) {
  std::mt19937 engine(1);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<std::optional<double>> speeds(3);
    for (auto& speed : speeds) speed = std::uniform_real_distribution(0.5, 1.0)(engine);
    const auto time = [&](const std::vector<std::size_t>& shares) {
      double longest = 0;
      for (int i = 0; i < 3; ++i) longest = std::max(longest, (6000.0 + shares[i]) / *speeds[i]);
      return longest;
    };
    const double balanced = time(balance_shares(6000, speeds));
    for (std::size_t a = 0; a <= 6000; a += 100) {
      for (std::size_t b = 0; a + b <= 6000; b += 100)
        ASSERT_LE(balanced, time({a, b, 6000 - a - b}) + 2);
    }
  }
}

TEST(Shares, AssignAPartToTheLargestOverlapOrElseTheFirst) {
  const p2p::RoundGroup group{0, std::vector(2, p2p::Member{{{}, "somewhere:1"}})};
  EXPECT_THAT(p2p::assign_reducers({4, 4, 2}, group), ElementsAre(0, 1, 1));
  EXPECT_THAT(p2p::assign_reducers({2, 4, 4}, group), ElementsAre(0, 0, 1));
  EXPECT_THAT(p2p::assign_reducers({4, 2, 4}, group), ElementsAre(0, 0, 1));
}

TEST(Swarm, GivesAllKindsTheSameWeightedMean) {
  SimulatedSwarm swarm;
  swarm.add({.kind = PeerKind::kAuxiliary});
  swarm.add();
  swarm.add({.kind = PeerKind::kClient});
  EXPECT_EQ(swarm.wait(swarm.add({}, {.behind_nat = true}).joined()), PeerKind::kClient);
  swarm.add({.bytes_per_second = 0});
  swarm.fill(300'000);
  std::vector<SimulatedSwarm::Round> rounds;
  for (int peer = 1; peer < 5; ++peer)
    rounds.push_back(swarm.start(peer, {.weight = peer - 1.0, .part_bytes = 4000}));
  const RoundReport report = swarm.wait(rounds)[0];

  std::vector<std::size_t> shares(5, 1);
  for (const RoundMember& member : report.members) shares[swarm.index_of(member.id)] = member.share;
  EXPECT_THAT(shares, ElementsAre(150'000, 150'000, 0, 0, 0));
  std::vector<double> mean(300'000);
  for (std::size_t i = 0; i < mean.size(); ++i)
    mean[i] = (swarm.inputs[2][i] + 2.0 * swarm.inputs[3][i] + 3.0 * swarm.inputs[4][i]) / 6;
  EXPECT_LT(relative_squared_error(swarm.data[1], mean), 1e-13);
  for (int peer = 2; peer < 5; ++peer) EXPECT_TRUE(same_bits(swarm.data[peer], swarm.data[1]));
}

TEST(Swarm, RejectsAFullPeerThatCannotBeDialled) {
  SimulatedSwarm swarm(1);
  EXPECT_CONTAINS(
      message_of<Error>([&] { swarm.add({.kind = PeerKind::kFull}, {.behind_nat = true}); }),
      "cannot dial this peer");
}

TEST(Swarm, TakesFourRoundTripsOnceAllPeersHaveArrived) {
  SimulatedSwarm swarm(4, {.latency = 25ms});
  swarm.fill(1000);
  const Duration start = swarm.loop->now();
  for (const RoundReport& report : swarm.wait(swarm.start_all()))
    EXPECT_EQ(report.members.size(), 4);
  EXPECT_LT(swarm.seconds_since(start), 0.42);
}

TEST(Swarm, WaitsOnlyOnceForAKnownPeerThatStaysAway) {
  SimulatedSwarm swarm(3);
  swarm.fill(10);
  auto rounds = std::vector{swarm.start(0), swarm.start(1)};
  swarm.loop->run_for(4s);
  rounds.push_back(swarm.start(2));
  EXPECT_EQ(swarm.wait(rounds)[0].members.size(), 3);

  for (const double expected : {5.0, 0.0}) {
    const Duration start = swarm.loop->now();
    EXPECT_EQ(swarm.wait({swarm.start(0), swarm.start(1)})[0].members.size(), 2);
    EXPECT_NEAR(swarm.seconds_since(start), expected, 0.2);
  }
}

TEST(Swarm, WaitsForTheGroupSizeUntilTheMatchmakingTime) {
  SimulatedSwarm swarm(2);
  swarm.fill(10);
  const auto early = swarm.start(0, {.group_size = 3});
  swarm.loop->run_for(20s);
  const Duration start = swarm.loop->now();
  EXPECT_EQ(swarm.wait({early, swarm.start(1, {.group_size = 3})})[0].members.size(), 2);
  EXPECT_NEAR(swarm.seconds_since(start), 5, 0.2);
}

TEST(Swarm, SendsLittleWhileWaitingForAGroup) {
  SimulatedSwarm swarm(2);
  swarm.fill(10);
  std::vector<double> bytes;
  for (const bool searching : {false, true}) {
    const auto before = swarm.wait(swarm.peers[0].stats()).bytes_sent;
    if (searching) {
      EXPECT_THROW(swarm.wait(swarm.start(0)), TimeoutError);
    } else {
      swarm.loop->run_for(60s);
    }
    bytes.push_back(static_cast<double>(swarm.wait(swarm.peers[0].stats()).bytes_sent - before));
  }
  EXPECT_LT(bytes[1], 1.2 * bytes[0]);
  EXPECT_TRUE(same_bits(swarm.data[0], swarm.inputs[0]));
}

TEST(Swarm, GroupsPeersByKey) {
  SimulatedSwarm swarm(4);
  swarm.fill(100);
  std::vector<SimulatedSwarm::Round> rounds;
  rounds.reserve(4);
  for (int peer = 0; peer < 4; ++peer)
    rounds.push_back(swarm.start(peer, {.key = peer % 2 ? "odd" : "even"}));
  swarm.wait(rounds);
  EXPECT_TRUE(same_bits(swarm.data[0], swarm.data[2]) && same_bits(swarm.data[1], swarm.data[3]));
  EXPECT_FLOAT_EQ(swarm.data[0][7], (swarm.inputs[0][7] + swarm.inputs[2][7]) / 2);
}

TEST(Swarm, ReachesTheExactMeanThroughSmallGroups) {
  for (const auto& [size, rounds] : {std::pair(2U, 3), std::pair(4U, 2), std::pair(4U, 3)}) {
    SimulatedSwarm swarm(static_cast<int>(std::pow(size, rounds)));
    swarm.fill(20);
    std::vector<double> mean(20);
    for (const Floats& input : swarm.inputs) {
      for (int i = 0; i < 20; ++i) mean[i] += input[i] / static_cast<double>(swarm.peers.size());
    }
    for (int round = 0; round < rounds; ++round) {
      EXPECT_GT(relative_squared_error(swarm.data[0], mean), 1e-3);
      for (const auto& report : swarm.wait(swarm.start_all({.group_size = size})))
        EXPECT_EQ(report.members.size(), size);
    }
    for (const Floats& result : swarm.data) EXPECT_LT(relative_squared_error(result, mean), 1e-11);
  }
}

TEST(Swarm, KeepsMixingAllPeersAfterShrinking) {
  SimulatedSwarm swarm(16);
  swarm.fill(10);
  for (int round = 0; round < 3; ++round) swarm.wait(swarm.start_all({.group_size = 2}));
  while (swarm.peers.size() > 6) swarm.peers.pop_back();
  const Duration start = swarm.loop->now();
  for (int round = 0; round < 30; ++round) swarm.wait(swarm.start_all({.group_size = 2}));
  EXPECT_LT(swarm.seconds_since(start), 2);
  for (int peer = 1; peer < 6; ++peer) EXPECT_NEAR(swarm.data[peer][0], swarm.data[0][0], 1e-3);
}

TEST(Swarm, MovesTrafficOffASlowLink) {
  SimulatedSwarm swarm(3, {.bytes_per_second = 100e6});
  swarm.add({}, {.bytes_per_second = 10e6});
  std::vector<RoundReport> slow;
  for (unsigned round = 0; round < 2; ++round) {
    swarm.fill(4 << 20, round);
    slow.push_back(swarm.wait(swarm.start_all())[3]);
  }
  const auto share = [&](const RoundReport& report) {
    return std::ranges::find(report.members, swarm.peers[3].id(), &RoundMember::id)->share;
  };
  EXPECT_EQ(share(slow[0]), 1 << 20);
  EXPECT_EQ(share(slow[1]), 0);
  EXPECT_LT(slow[1].exchange_time, slow[0].exchange_time * 0.8);
}

TEST(Swarm, FillsALongLinkWithSeveralConnections) {
  std::vector<Duration> times;
  for (const std::optional<int> connections : {std::optional(1), std::optional<int>()}) {
    SimulatedSwarm swarm;
    for (int i = 0; i < 2; ++i) swarm.add({.connections = connections}, {.latency = 25ms});
    swarm.fill(4 << 20);
    swarm.wait(swarm.start_all());
    times.push_back(swarm.wait(swarm.start_all())[0].exchange_time);
  }
  EXPECT_LT(times[1], times[0] * 0.4);
}

TEST(Swarm, DoesNotTimeOutWhileASlowLinkMakesProgress) {
  SimulatedSwarm swarm(3, {.bytes_per_second = 400e3});
  swarm.fill(1 << 20);
  const RoundReport report = swarm.wait(swarm.start_all({.timeout = 2s}))[0];
  EXPECT_GT(report.exchange_time, 10s);
  EXPECT_THAT(report.failures, testing::IsEmpty());
}

TEST(Swarm, IsDeterministicForASeed) {
  std::vector<std::pair<Duration, Floats>> runs;
  for (const std::uint64_t seed : {1, 1, 2}) {
    SimulatedSwarm swarm(5, {}, seed);
    swarm.fill(5000);
    swarm.wait(swarm.start_all({}, "eden2"));
    runs.emplace_back(swarm.loop->now(), swarm.data[0]);
  }
  EXPECT_EQ(runs[0], runs[1]);
  EXPECT_NE(runs[0], runs[2]);
}

TEST(Swarm, CountsFewerBytesOnASlowLinkAndMoreOnTheOthers) {
  SimulatedSwarm swarm(3, {.bytes_per_second = 100e6});
  swarm.add({}, {.bytes_per_second = 10e6});
  for (unsigned round = 0; round < 2; ++round) {
    const auto sent = [&](int peer) { return swarm.wait(swarm.peers[peer].stats()).bytes_sent; };
    const auto fast = [&] { return sent(0) + sent(1) + sent(2); };
    const auto slow_before = sent(3);
    const auto fast_before = fast();
    swarm.fill(4 << 20, round);
    swarm.wait(swarm.start_all());
    // In units of the tensor's size, a peer sends 1.5 with an equal share, and 1 with no share.
    EXPECT_NEAR(static_cast<double>(sent(3) - slow_before) / (16 << 20), round ? 1 : 1.5, 0.05);
    EXPECT_NEAR(static_cast<double>(fast() - fast_before) / (16 << 20), round ? 5 : 4.5, 0.15);
  }
}

}  // namespace
}  // namespace thinwire::test
