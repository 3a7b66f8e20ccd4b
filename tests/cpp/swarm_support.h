#pragma once

// The fixture of the swarm tests.

#include <algorithm>
#include <deque>

#include "frame_interceptor.h"
#include "support.h"

namespace thinwire::test {

using namespace std::chrono_literals;

/// A swarm on a simulated network, in simulated time.
struct SimulatedSwarm {
  using Round = Pending<RoundReport>;

  explicit SimulatedSwarm(int count = 0, const HostModel& link = {}, std::uint64_t seed = 0)
      : internet(loop, seed) {
    for (int i = 0; i < count; ++i) add({}, link);
  }

  /// Adds a peer without waiting for it to join. By default it joins through the first peer.
  Swarm& start_joining(SwarmOptions options, const HostModel& link) {
    if (options.peers.empty() && !hosts.empty()) options.peers = {hosts[0]};
    Uplink uplink = internet.add_host(link);
    uplink.network = std::make_unique<FrameInterceptor>(std::move(uplink.network), hosts.size(),
                                                        *loop, frame_hook);
    hosts.push_back(uplink.address);
    return peers.emplace_back(std::move(uplink), options);
  }
  Swarm& add(const SwarmOptions& options = {}, const HostModel& link = {}) {
    Swarm& peer = start_joining(options, link);
    peer.wait(peer.joined());
    return peer;
  }

  void await_joins() {
    for (Swarm& peer : peers) peer.wait(peer.joined());
  }

  void kill(std::size_t peer) { internet.kill(hosts[peer]); }
  void freeze(std::size_t peer) { internet.move(hosts[peer], 1000 + static_cast<int>(peer)); }

  /// Gives each peer its own random tensor of `count` values.
  void fill(std::size_t count, unsigned seed = 0) {
    data.clear();
    for (unsigned peer = 0; peer < peers.size(); ++peer)
      data.push_back(normal(count, 1000 * seed + peer));
    inputs = data;
  }

  Round start(std::size_t peer, const RoundOptions& options = {}, const Codec& codec = {}) {
    return peers[peer].average_async({{data[peer], codec}}, options);
  }

  std::vector<Round> start_all(const RoundOptions& options = {}, const Codec& codec = {}) {
    std::vector<Round> rounds;
    for (std::size_t peer = 0; peer < peers.size(); ++peer)
      rounds.push_back(start(peer, options, codec));
    return rounds;
  }

  /// Runs the loop until the future completes, with or without an error.
  void await(const Future& future) const {
    const Duration deadline = loop->now() + 10min;
    while (!future.done() && loop->now() < deadline) loop->run_for(1ms);
    if (!future.done()) throw std::logic_error("it hangs");
  }

  template <class Result>
  Result wait(const Pending<Result>& pending) {
    await(pending.future);
    return peers[0].wait(pending);
  }

  std::vector<RoundReport> wait(const std::vector<Round>& rounds) {
    std::vector<RoundReport> reports;
    reports.reserve(rounds.size());
    for (const Round& round : rounds) reports.push_back(wait(round));
    return reports;
  }

  std::size_t index_of(const std::string& id) const {
    return std::ranges::find(peers, id, &Swarm::id) - peers.begin();
  }

  /// The expected result: the weighted mean of the inputs of the report's members.
  std::vector<double> mean_of(const RoundReport& report) const {
    double total = 0;
    for (const RoundMember& member : report.members) total += member.weight;
    std::vector<double> mean(inputs[0].size());
    for (const RoundMember& member : report.members) {
      for (std::size_t i = 0; member.weight > 0 && i < mean.size(); ++i)
        mean[i] += inputs[index_of(member.id)][i] * member.weight / total;
    }
    return mean;
  }

  double seconds_since(Duration start) const {
    return std::chrono::duration<double>(loop->now() - start).count();
  }

  std::shared_ptr<SimulatedLoop> loop = std::make_shared<SimulatedLoop>();
  const std::shared_ptr<FrameInterceptor::Hook> frame_hook =
      std::make_shared<FrameInterceptor::Hook>();
  SimulatedInternet internet;
  std::vector<std::string> hosts;
  std::vector<Floats> inputs;  ///< Each peer's tensor before averaging.
  std::vector<Floats> data;    ///< Each peer's tensor, which rounds overwrite.
  std::deque<Swarm> peers;
};

}  // namespace thinwire::test
