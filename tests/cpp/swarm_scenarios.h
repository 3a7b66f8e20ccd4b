#pragma once

// One test scenario for each operation of a swarm, for fault injection and fuzzing.

#include "swarm_support.h"

namespace thinwire::test {

enum class SwarmScenario : std::uint8_t {
  kJoin,
  kRound,
  kRoundWithFeedback,
  kDownload,
  kDirectory
};
inline constexpr const char* kSwarmScenarioNames[] = {"join", "round", "round_with_feedback",
                                                      "download", "directory"};

/// Three full peers, and a fourth peer that is a client if the seed is odd.
struct SwarmScenarioJob : SimulatedSwarm {
  static constexpr HostModel kLink{.latency = 2ms, .bytes_per_second = 4e6};
  static constexpr std::size_t kPeers = 4;
  static constexpr std::size_t kLast = kPeers - 1;

  SwarmScenarioJob(SwarmScenario scenario, unsigned seed)
      : SimulatedSwarm(kLast, kLink, seed), scenario(scenario) {
    last_options = {.peers = hosts, .kind = seed % 2 == 1 ? PeerKind::kClient : PeerKind::kFull};
    if (scenario != SwarmScenario::kJoin) add(last_options, kLink);
    fill(3000, seed);
    for (std::size_t peer = 0; scenario == SwarmScenario::kDownload && peer < 2; ++peer) {
      peers[peer].offer_state(
          "", [](const DeliverSnapshot& deliver) { deliver(Snapshot("about", {{state}}), ""); });
    }
    loop->run_for(1s + 37ms * seed);
  }

  ~SwarmScenarioJob() { *frame_hook = nullptr; }

  /// Starts the operation, and returns once it has ended everywhere, with or without an error.
  void run_scenario() {
    std::vector<Future> futures;
    if (scenario == SwarmScenario::kJoin) {
      futures = {start_joining(last_options, kLink).joined().future};
    } else if (scenario == SwarmScenario::kDownload) {
      futures = {download.emplace(peers[kLast].download_state({.timeout = 5s})).future};
    } else if (scenario == SwarmScenario::kDirectory) {
      futures = {stored.emplace(peers[kLast].put("key", "value", 1h, "subkey")).future,
                 peers[0].get("key").future};
    } else {
      rounds = start_all({.key = "x", .timeout = 15s, .part_bytes = 700},
                         scenario == SwarmScenario::kRound ? "none" : "int4+ef");
      for (const Round& round : rounds) futures.push_back(round.future);
    }
    for (const Future& future : futures) await(future);
  }

  const SwarmScenario scenario;
  static inline const Floats state = normal(200'000, 1);
  SwarmOptions last_options;
  std::vector<Round> rounds;
  std::optional<Pending<Download>> download;
  std::optional<Pending<bool>> stored;
};

}  // namespace thinwire::test
