// The swarm's directory (its DHT), with up to hundreds of peers that join and fail.

#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "swarm_support.h"

namespace thinwire::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

TEST(Directory, KeepsEachSubkeyUntilItExpires) {
  SimulatedSwarm swarm(12);
  const auto put = [&](int peer, const char* subkey, const char* value, Duration lifetime) {
    return swarm.wait(swarm.peers[peer].put("key", value, lifetime, subkey));
  };
  const auto get = [&](int peer) { return swarm.wait(swarm.peers[peer].get("key")).values; };
  EXPECT_TRUE(put(1, "a", "first", 20s) && put(2, "b", "other", 40s));
  EXPECT_FALSE(put(3, "a", "shorter", 10s));
  EXPECT_THAT(get(4), ElementsAre(Pair("a", "first"), Pair("b", "other")));
  EXPECT_TRUE(put(3, "a", "longer", 30s) && put(3, "a", "renewed", 30s));
  swarm.loop->run_for(25s);
  EXPECT_THAT(get(5), ElementsAre(Pair("a", "renewed"), Pair("b", "other")));
  swarm.loop->run_for(10s);
  EXPECT_THAT(get(6), ElementsAre(Pair("b", "other")));
  swarm.loop->run_for(10s);
  EXPECT_THAT(get(7), IsEmpty());
}

TEST(Directory, KeepsARecordAfterAllItsFirstReplicasDie) {
  SimulatedSwarm swarm(8);
  swarm.wait(swarm.peers[0].put("key", "value", 1h));
  for (int old = 0; old < 24; ++old) {
    swarm.add({.peers = {swarm.hosts.back()}});
    swarm.kill(old);
    swarm.loop->run_for(3s);
  }
  EXPECT_THAT(swarm.wait(swarm.peers.back().get("key")).values, ElementsAre(Pair("", "value")));
}

TEST(Directory, IsNotDelayedByAFrozenPeer) {
  SimulatedSwarm swarm(5);
  swarm.wait(swarm.peers[0].put("key", "value", 1h));
  swarm.loop->run_for(5s);
  swarm.freeze(0);
  const Duration start = swarm.loop->now();
  EXPECT_THAT(swarm.wait(swarm.peers[1].get("key")).values, ElementsAre(Pair("", "value")));
  EXPECT_LT(swarm.seconds_since(start), 0.5);
}

TEST(Directory, JoinsPeersThatShareOneListOfAddresses) {
  SimulatedSwarm swarm;
  const std::vector<std::string> list{"host0:1", "host1:1", "host2:1", "nowhere:1"};
  for (int i = 0; i < 3; ++i) swarm.add({.peers = list});
  for (Swarm& peer : swarm.peers) EXPECT_EQ(swarm.wait(peer.peers()).size(), 3);
  EXPECT_CONTAINS(message_of<TimeoutError>([&] { swarm.add({.peers = {"nowhere:1"}}); }),
                  "nowhere:1");
}

TEST(Directory, LookupCostGrowsLogarithmically) {
  SimulatedSwarm swarm(1);
  std::mt19937 engine(0);
  std::vector<double> calls;
  for (const std::size_t size : {16, 64, 256}) {
    while (swarm.peers.size() < size)
      swarm.add({.peers = {swarm.hosts[engine() % swarm.hosts.size()]}});
    double sum = 0;
    for (int i = 0; i < 100; ++i) {
      const std::string key = std::to_string(size + i);
      swarm.wait(swarm.peers[engine() % size].put(key, key + "!", 1h));
      const Listing found = swarm.wait(swarm.peers[engine() % size].get(key));
      ASSERT_THAT(found.values, ElementsAre(Pair("", key + "!")));
      ASSERT_LE(found.hops, std::log2(size) / 2);
      sum += found.calls;
    }
    calls.push_back(sum / 100);
    RecordProperty("calls_among_" + std::to_string(size), std::to_string(calls.back()));
    EXPECT_LT(calls.back(), 2 + std::log2(size));
  }
  EXPECT_GT(calls[2], calls[0]);
}

TEST(Directory, SupportsAveragingAmong256PeersWithChurn) {
  constexpr HostModel kLink{.latency = 10ms, .bytes_per_second = 12e6};
  // Peers join in batches, because each simulated second costs the heartbeats of all peers.
  SimulatedSwarm swarm(1, kLink, 7);
  while (swarm.peers.size() < 256) {
    swarm.start_joining({}, kLink);
    if (swarm.peers.size() % 16 == 0) swarm.await_joins();
  }
  swarm.wait(swarm.peers[0].put("key", "value", 1h));
  std::vector<std::size_t> alive(256);
  std::iota(alive.begin(), alive.end(), 0);
  swarm.data.reserve(400);
  swarm.fill(8);
  const RoundOptions options{.group_size = 16};
  std::mt19937 engine(0);

  for (int round = 0; round < 6; ++round) {
    swarm.inputs = swarm.data;
    std::map<std::size_t, SimulatedSwarm::Round> running;
    for (const std::size_t peer : alive) running.emplace(peer, swarm.start(peer, options));
    for (int i = 0; i < 8; ++i) {  // The victims include the peer that started the run.
      swarm.loop->run_for(engine() % 40 * 1ms);
      const auto victim = alive.begin() + (round + i == 0 ? 0 : engine() % alive.size());
      i % 2 ? swarm.freeze(*victim) : swarm.kill(*victim);
      alive.erase(victim);
    }
    for (const std::size_t peer : alive) {
      try {
        const RoundReport report = swarm.wait(running.at(peer));
        ASSERT_LT(relative_squared_error(swarm.data[peer], swarm.mean_of(report)), 1e-10);
      } catch (const TimeoutError&) {
        FAIL() << "peer " << peer << " found no group in round " << round;
      }
    }
    for (const std::size_t survivors = alive.size(); alive.size() < 256;) {
      const std::size_t donor = alive[engine() % survivors];
      alive.push_back(swarm.peers.size());
      swarm.start_joining({.peers = {swarm.hosts[donor]}}, kLink);
      swarm.data.push_back(swarm.data[donor]);
    }
    swarm.await_joins();
  }
  for (const std::size_t peer : alive)
    EXPECT_NEAR(swarm.data[peer][0], swarm.data[alive[0]][0], 5e-3);
  swarm.loop->run_for(4s);
  std::set<std::size_t> listed;
  for (const PeerInfo& peer : swarm.wait(swarm.peers.back().peers()))
    listed.insert(swarm.index_of(peer.id));
  EXPECT_EQ(listed, std::set(alive.begin(), alive.end()));
  EXPECT_THAT(swarm.wait(swarm.peers.back().get("key")).values, ElementsAre(Pair("", "value")));
}

}  // namespace
}  // namespace thinwire::test
