// Peers that die, freeze or are cut off, at every moment of a round or a download.

#include <set>

#include "swarm_support.h"

namespace thinwire::test {
namespace {

constexpr HostModel kLink{.latency = 2ms, .bytes_per_second = 4e6};

struct Fault {
  bool freezes;
  std::size_t count;
  bool with_clients;
  std::optional<std::size_t> group_size;
};

class SwarmFault : public testing::TestWithParam<Fault> {};

TEST_P(SwarmFault, SurvivorsAgreeWithinFiveSeconds) {
  const auto [freezes, count, with_clients, group_size] = GetParam();
  std::map<std::size_t, int> outcomes;
  for (std::size_t victim = 0; victim < 4; ++victim) {
    for (Duration moment = -20ms; moment < 110ms; moment += 3ms) {
      SCOPED_TRACE(testing::Message() << "peer " << victim << " at " << moment / 1ms << " ms");
      SimulatedSwarm swarm(2, kLink, moment.count());
      for (int i = 0; i < 2; ++i)
        swarm.add({.kind = with_clients ? PeerKind::kClient : PeerKind::kFull}, kLink);
      swarm.fill(count);
      swarm.loop->run_for(1s + 7 * moment);
      const Duration start = swarm.loop->now() + 20ms;
      swarm.loop->post_after(20ms + moment, [&, freezes = freezes] {
        freezes ? swarm.freeze(victim) : swarm.kill(victim);
      });
      swarm.loop->run_for(20ms);
      const auto rounds = swarm.start_all({.group_size = group_size, .part_bytes = 8000});

      const std::size_t first = victim == 0 ? 1 : 0;
      const RoundReport report = swarm.wait(rounds[first]);
      for (std::size_t peer = 0; peer < 4; ++peer) {
        if (peer == victim) continue;
        ASSERT_EQ(swarm.wait(rounds[peer]).id, report.id);
        ASSERT_TRUE(same_bits(swarm.data[peer], swarm.data[first]));
      }
      ASSERT_LT(relative_squared_error(swarm.data[first], swarm.mean_of(report)), 1e-13);
      // A group of a fixed size waits the whole matchmaking time for a peer whose loss it missed.
      const double limit = group_size && report.failures.empty() ? 5.3 : freezes ? 4.2 : 0.6;
      ASSERT_LT(swarm.seconds_since(start), limit);
      ++outcomes[report.members.size()];
    }
  }
  EXPECT_GT(outcomes[3], 10);
  EXPECT_GT(outcomes[4], 10);
}

INSTANTIATE_TEST_SUITE_P(Each, SwarmFault,
                         testing::Values(Fault{false, 20'000, false}, Fault{true, 20'000, false},
                                         Fault{false, 10, false}, Fault{true, 10, false},
                                         Fault{false, 20'000, true}, Fault{true, 20'000, true},
                                         Fault{false, 20'000, false, 4},
                                         Fault{true, 20'000, false, 4}));

TEST(SwarmFaults, AFrozenPeerRejoinsWithoutStallingTheOthers) {
  for (Duration moment = 0ms; moment < 400ms; moment += 3ms) {
    SimulatedSwarm swarm(4, kLink, moment.count());
    swarm.fill(10);
    const std::size_t victim = moment / 3ms % 4;
    swarm.loop->post_after(moment, [&] { swarm.freeze(victim); });
    swarm.loop->post_after(moment + 4s, [&] { swarm.internet.move(swarm.hosts[victim], 0); });
    auto rounds = swarm.start_all();
    std::vector<Duration> started_at(4, swarm.loop->now());
    std::size_t members = 0;
    for (const Duration end = swarm.loop->now() + 9s; swarm.loop->now() < end;
         swarm.loop->run_for(50ms)) {
      for (std::size_t peer = 0; peer < 4; ++peer) {
        const bool awake = swarm.loop->now() > end - 5s + moment;
        if (peer != victim) {
          ASSERT_LT(swarm.seconds_since(started_at[peer]), awake ? 1.5 : 4.2) << moment / 1ms;
        }
        if (!rounds[peer].future.done()) continue;
        if (peer == victim) members = swarm.wait(rounds[peer]).members.size();
        rounds[peer] = swarm.start(peer);
        started_at[peer] = swarm.loop->now();
      }
    }
    ASSERT_EQ(members, 4) << moment / 1ms;
  }
}

TEST(SwarmFaults, ErrorFeedbackAdvancesOnlyInTheCommittedRound) {
  std::vector<StateDict> states;
  for (const bool disturbed : {false, true}) {
    SimulatedSwarm swarm(3, kLink);
    swarm.fill(400'000);
    const auto rounds = swarm.start_all({.key = "x", .part_bytes = 8000}, "int4+ef");
    swarm.loop->run_for(50ms);
    if (disturbed) swarm.kill(2);
    EXPECT_EQ(swarm.wait(rounds[0]).failures.size(), disturbed ? 1 : 0);
    states.push_back(swarm.peers[0].state_dict("x"));
  }
  EXPECT_FALSE(states[0].streams.empty());
  EXPECT_EQ(states[0].streams, states[1].streams);
}

TEST(SwarmFaults, TheLastPeerTimesOutWithItsTensorUnchanged) {
  SimulatedSwarm swarm(2, kLink);
  swarm.fill(400'000);
  const auto rounds = swarm.start_all({.timeout = 8s, .part_bytes = 8000});
  swarm.loop->run_for(300ms);
  swarm.kill(1);
  EXPECT_CONTAINS(message_of<TimeoutError>([&] { swarm.wait(rounds[0]); }), "was lost");
  EXPECT_TRUE(same_bits(swarm.data[0], swarm.inputs[0]));
}

TEST(SwarmFaults, AQuorumLetsAtMostOneSideOfAPartitionContinue) {
  for (const std::size_t minority : {1, 2}) {
    for (Duration moment = 0ms; moment < 110ms; moment += 4ms) {
      SimulatedSwarm swarm(4, kLink, moment.count());
      swarm.fill(20'000);
      const RoundOptions options{.quorum = 3, .timeout = 12s, .part_bytes = 8000};
      const auto rounds = swarm.start_all(options);
      swarm.loop->run_for(moment);
      for (std::size_t peer = 0; peer < minority; ++peer) swarm.internet.move(swarm.hosts[peer], 1);
      swarm.loop->run_for(40s);
      // All peers that applied a round must have applied the same round.
      std::set<std::uint64_t> applied;
      for (std::size_t peer = 0; peer < 4; ++peer) {
        try {
          applied.insert(swarm.wait(rounds[peer]).id);
        } catch (const TimeoutError&) {
          EXPECT_TRUE(minority == 2 || peer == 0);
          EXPECT_TRUE(same_bits(swarm.data[peer], swarm.inputs[peer]));
        }
      }
      EXPECT_LE(applied.size(), 1) << moment / 1ms;
      EXPECT_THROW(swarm.wait(swarm.start(0, options)), TimeoutError);

      for (const std::string& host : swarm.hosts) swarm.internet.move(host, 0);
      swarm.loop->run_for(20s);
      for (const auto& report : swarm.wait(swarm.start_all(options)))
        EXPECT_EQ(report.members.size(), 4);
    }
  }
}

TEST(SwarmFaults, ClientsAreToldWhyNoGroupForms) {
  SimulatedSwarm swarm;
  swarm.add({.kind = PeerKind::kAuxiliary, .bytes_per_second = 0});
  for (int i = 0; i < 2; ++i) swarm.add({.kind = PeerKind::kClient});
  swarm.fill(10);
  for (const char* expected_error : {"no peer can reduce", "none that accepts connections"}) {
    for (const auto& round : {swarm.start(1, {.timeout = 5s}), swarm.start(2, {.timeout = 5s})})
      EXPECT_CONTAINS(message_of<TimeoutError>([&] { swarm.wait(round); }), expected_error);
    swarm.kill(0);
  }
}

// Peers 1 and 2 offer a state, and peer 1 has the greater version. Peer 3 has a slow link.
struct SwarmOfferingState : SimulatedSwarm {
  SwarmOfferingState(bool same_state, PeerKind kind) : SimulatedSwarm(1, kLink) {
    for (int i = 0; i < 2; ++i) add({.kind = kind}, kLink);
    add({.kind = kind}, {.bytes_per_second = 400e3});
    fill(1 << 20);
    if (same_state) data[2] = data[1];
    for (int peer = 1; peer < 3; ++peer) {
      peers[peer].report_progress("", {{3.0 - peer}});
      peers[peer].offer_state("", [this, peer](const DeliverSnapshot& deliver) {
        deliver(Snapshot("about", {{data[peer]}}, {3.0 - peer}), "");
      });
    }
    loop->run_for(1s);
  }

  Floats values_of(const Download& download) const {
    Floats values(data[0].size());
    decode(download.snapshot.value().tensors().at(0), values);
    return values;
  }
};

TEST(SwarmDownload, ContinuesFromAnotherDonor) {
  for (const PeerKind kind : {PeerKind::kFull, PeerKind::kClient}) {
    for (const bool same_state : {true, false}) {
      SwarmOfferingState swarm(same_state, kind);
      const auto pending = swarm.peers[3].download_state({.timeout = 4s});
      swarm.loop->run_for(5s);
      same_state ? swarm.kill(1) : swarm.freeze(1);
      const Download download = swarm.wait(pending);
      EXPECT_EQ(download.donor, swarm.peers[2].id());
      EXPECT_EQ(download.failures.size(), 1);
      EXPECT_EQ(download.snapshot->metadata(), "about");
      EXPECT_TRUE(same_bits(swarm.values_of(download), swarm.data[2]));
      EXPECT_NEAR(static_cast<double>(download.bytes_received) / (4 << 20), same_state ? 1 : 1.5,
                  0.1);
    }
  }
}

TEST(SwarmDownload, AsksOnlyTheChosenDonorAndPassesItTheQuery) {
  SimulatedSwarm swarm(3, kLink);
  for (int peer = 0; peer < 2; ++peer) {
    swarm.peers[peer].offer_state(
        "", [peer](const std::string& query, const DeliverSnapshot& deliver) {
          query == "bad" ? deliver({}, "no such part")
                         : deliver(Snapshot(std::to_string(peer) + query, {}), "");
        });
  }
  swarm.wait(swarm.peers[2].peers());
  const auto ask = [&](int peer, const std::string& query) {
    return swarm.peers[2].download_state({.query = query, .donor = swarm.peers[peer].id()});
  };
  const std::array asked{ask(0, "a"), ask(0, "b"), ask(1, "a"), ask(1, "bad")};
  EXPECT_EQ(swarm.wait(asked[0]).snapshot.value().metadata(), "0a");
  EXPECT_EQ(swarm.wait(asked[1]).snapshot.value().metadata(), "0b");
  EXPECT_EQ(swarm.wait(asked[2]).snapshot.value().metadata(), "1a");
  const Download refused = swarm.wait(asked[3]);
  EXPECT_TRUE(refused.exhausted);
  ASSERT_EQ(refused.failures.size(), 1);
  EXPECT_CONTAINS(refused.failures[0], "no such part");
}

TEST(SwarmFaults, APeerIsFoundSoonAfterALongOutage) {
  SimulatedSwarm swarm(3, kLink);
  swarm.freeze(2);
  swarm.loop->run_for(60s);
  EXPECT_EQ(swarm.wait(swarm.peers[0].peers()).size(), 2);
  swarm.internet.move(swarm.hosts[2], 0);
  swarm.loop->run_for(4s);
  for (Swarm& peer : swarm.peers) EXPECT_EQ(swarm.wait(peer.peers()).size(), 3);
}

TEST(SwarmDownload, IsUnaffectedByLaterChangesToTheState) {
  SwarmOfferingState swarm(false, PeerKind::kFull);
  const auto pending = swarm.peers[3].download_state();
  swarm.loop->run_for(1s);
  std::ranges::fill(swarm.data[1], 0);
  EXPECT_TRUE(same_bits(swarm.values_of(swarm.wait(pending)), swarm.inputs[1]));
}

TEST(SwarmDownload, StopsAfterThreeDamagedOversizedOrMissingSnapshots) {
  const Floats values = normal(100'000, 0);
  const Snapshot good("", {{values}});
  const std::map<std::string, SnapshotSource> sources{
      {"checksum", [&](const auto& deliver) { deliver(Snapshot(good.bytes(), {}, {}), ""); }},
      {"the limit is",
       [&](const auto& deliver) {
         deliver(Snapshot("", {{values}, {values}}), "");
       }},
      {"nothing came", [](const auto&) {}},
      {"not today", [](const auto& deliver) { deliver(std::nullopt, "not today"); }}};
  for (const auto& [expected_error, source] : sources) {
    SimulatedSwarm swarm(2);
    swarm.peers[0].offer_state("", source);
    swarm.loop->run_for(1s);
    const Download download = swarm.wait(swarm.peers[1].download_state({.max_bytes = 500'000}));
    EXPECT_TRUE(!download.snapshot && download.exhausted);
    ASSERT_EQ(download.failures.size(), 3);
    EXPECT_CONTAINS(download.failures[0], expected_error);
  }
}

TEST(SwarmDownload, MakesPeersInLockstepWait) {
  SwarmOfferingState swarm(true, PeerKind::kFull);
  swarm.peers[2].withdraw("");
  const Version version{2};
  Floats small[2] = {{1}, {3}};
  const auto start = [&](int peer, Version at) {
    return swarm.peers[peer].average_async({{small[peer / 2]}},
                                           {.min_group_size = 1, .version = at});
  };
  EXPECT_TRUE(swarm.wait(start(3, {})).behind);
  const auto download = swarm.peers[3].download_state({.newer_than = Version()});
  swarm.loop->run_for(100ms);
  const auto waiting = start(1, version);
  EXPECT_GT(swarm.wait(download).time, 10s);
  swarm.peers[3].report_progress("", {version});
  swarm.loop->run_for(2s);
  const auto reports = swarm.wait({waiting, start(3, version)});
  EXPECT_EQ(small[0][0], 2);
  EXPECT_EQ(reports[0].version, reports[1].version);
  EXPECT_EQ(reports[0].version->work, 4);
}

TEST(SwarmDownload, DelaysNoRoundOnceThePeerReportsDownloading) {
  SwarmOfferingState swarm(true, PeerKind::kFull);
  swarm.peers[2].withdraw("");
  const auto download = swarm.peers[3].download_state({.newer_than = Version()});
  swarm.peers[3].report_progress("", {.downloading = true});
  swarm.loop->run_for(1s);
  const RoundReport report = swarm.wait(swarm.start(1, {.min_group_size = 1, .version = {{2}}}));
  EXPECT_LT(report.search_time, 500ms);
  EXPECT_FALSE(download.future.done());
}

TEST(SwarmDownload, SharesItsLinkWithARound) {
  SwarmOfferingState swarm(true, PeerKind::kFull);
  const auto download = swarm.peers[3].download_state();  // It takes over 10 s.
  swarm.loop->run_for(2s);
  swarm.fill(25'000);
  const RoundOptions options{.group_size = 2};
  const auto reports = swarm.wait({swarm.start(1, options), swarm.start(3, options)});
  EXPECT_LT(reports[0].exchange_time, 2s);
  EXPECT_TRUE(swarm.wait(download).snapshot);
}

TEST(SwarmDownload, FillsALongLink) {
  SimulatedSwarm swarm(2, {.latency = 100ms, .bytes_per_second = 4e6});
  swarm.fill(4 << 20);
  swarm.peers[0].offer_state(
      "", [&](const DeliverSnapshot& deliver) { deliver(Snapshot("", {{swarm.data[0]}}), ""); });
  swarm.loop->run_for(2s);
  // With two chunks in each round trip, it would take 54 s.
  EXPECT_LT(swarm.wait(swarm.peers[1].download_state()).time, 15s);
}

TEST(SwarmDownload, DoesNotFailALonePeerWithAnOutdatedSchema) {
  SimulatedSwarm swarm(2, kLink);
  swarm.peers[0].report_progress("", {});
  swarm.peers[1].report_progress("", {.waiting = true, .downloading = true});
  swarm.loop->run_for(1s);
  swarm.fill(10);
  const RoundOptions options{.min_group_size = 1, .version = Version()};
  const auto lone = swarm.start(0, options);
  const auto outdated = swarm.start(1, options, "int8");
  EXPECT_EQ(swarm.wait(lone).members.size(), 1);
  EXPECT_THROW(swarm.wait(outdated), MismatchError);
}

TEST(SwarmFaults, TheReportSeparatesDetectionMatchmakingAndExchangeTime) {
  SimulatedSwarm swarm(3, kLink);
  swarm.fill(400'000);
  const Duration start = swarm.loop->now();
  const auto rounds = swarm.start_all({.part_bytes = 8000});
  swarm.loop->run_for(50ms);
  swarm.freeze(2);
  const RoundReport report = swarm.wait(rounds[0]);
  EXPECT_EQ(report.failures.size(), 1);
  EXPECT_GT(report.failed_time, 2s);  // The heartbeat timeout is 3 s.
  EXPECT_LT(report.failed_time, 4s);
  EXPECT_LT(report.search_time, 1s);
  EXPECT_GT(report.exchange_time, 350ms);  // 1.6 MB each way, at 4 MB/s.
  EXPECT_LT(report.exchange_time, 600ms);
  const std::chrono::duration<double> all =
      report.failed_time + report.search_time + report.exchange_time;
  EXPECT_NEAR(all.count(), swarm.seconds_since(start), 0.05);
}

TEST(SwarmDownload, ComesCloseToTheLineRate) {
  SwarmOfferingState swarm(true, PeerKind::kFull);
  const Download download = swarm.wait(swarm.peers[3].download_state());
  const std::chrono::duration<double> time = download.time;
  EXPECT_NEAR(static_cast<double>(download.bytes_received) / time.count() / 400e3, 1, 0.1);
}

}  // namespace
}  // namespace thinwire::test
