// Gossip in simulated time: many ranks, slow links, and a fault at every moment.

#include "forwarding.h"
#include "support.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

const LinkModel kSlowLinks{.latency = 5ms, .jitter = 20ms, .bytes_per_second = 1e6};

std::vector<Gossip> make_gossips(Simulation& job, const Topology& graph) {
  std::vector<Gossip> gossips;
  gossips.reserve(job.ranks.size());
  for (const Group& group : job.ranks) gossips.emplace_back(group, graph);
  return gossips;
}

std::vector<Window> make_windows(std::vector<Gossip>& gossips, std::vector<Floats>& xs,
                                 const WindowOptions& options = {}) {
  std::vector<Window> windows;
  windows.reserve(xs.size());
  for (Floats& x : xs) windows.push_back(gossips[windows.size()].window("w", x, options));
  for (const Window& window : windows) window.wait(window.ready());
  return windows;
}

std::vector<double> mean_of(const std::vector<Floats>& xs) {
  std::vector<double> mean(xs[0].size());
  for (const Floats& x : xs) {
    for (std::size_t i = 0; i < x.size(); ++i) mean[i] += double{x[i]} / std::ssize(xs);
  }
  return mean;
}

TEST(Gossip, OnePeerRoundsGiveSixtyFourRanksTheirMean) {
  Simulation job(64, {.chunk_bytes = 1024}, kSlowLinks);
  auto gossips = make_gossips(job, topology::exponential(64));
  auto xs = job.data(3000);
  const auto mean = mean_of(xs);
  job.run([&](Group& group) {
    const int rank = group.rank();
    const auto start = [&](int step) {
      return gossips[rank].average_async(
          {{xs[rank]}},
          {.round = topology::one_peer_exponential(64, rank, step), .check = step == 2});
    };
    for (int step = 0; step < 5; ++step) start(step);
    return start(5);
  });
  for (const Floats& x : xs) EXPECT_LT(relative_squared_error(x, mean), 1e-12);
}

TEST(Gossip, AStepTakesAsLongInALargeGroupAsInASmallOne) {
  const auto time_of = [](int size) {
    Simulation job(size, {}, {.latency = 5ms, .bytes_per_second = 1e6});
    auto gossips = make_gossips(job, topology::ring(size));
    auto xs = job.data(100'000);
    job.run([&](Group& group) { return gossips[group.rank()].ready(); });
    const Duration before = job.loop->now();
    job.run(
        [&](Group& group) { return gossips[group.rank()].average_async({{xs[group.rank()]}}); });
    return std::chrono::duration<double>(job.loop->now() - before).count();
  };
  EXPECT_NEAR(time_of(4), 0.405, 0.01);
  EXPECT_NEAR(time_of(48), 0.405, 0.01);
}

TEST(Gossip, TheResultDoesNotDependOnTheChunkSize) {
  const auto result = [](std::size_t chunk_bytes) {
    Simulation job(5, {.chunk_bytes = chunk_bytes}, kSlowLinks);
    auto gossips = make_gossips(job, topology::star(5));
    auto xs = job.data(9000);
    auto ys = job.data(700, 1);
    for (int round = 0; round < 3; ++round) {
      job.run([&](Group& group) {
        const int rank = group.rank();
        return gossips[rank].average_async({{xs[rank], "eden2", "x"}, {ys[rank]}});
      });
    }
    xs[1].insert(xs[1].end(), ys[0].begin(), ys[0].end());
    return xs[1];
  };
  EXPECT_TRUE(same_bits(result(100), result(1 << 20)));
}

TEST(Gossip, ARankThatDiesAtAnyMomentIsNamedAndNoCopyChanges) {
  for (Duration moment = 0ms; moment < 60ms; moment += 7ms) {
    Simulation job(5, {.chunk_bytes = 1024}, {.latency = 2ms, .bytes_per_second = 1e5});
    auto gossips = make_gossips(job, topology::ring(5));
    auto xs = job.data(20'000);
    const auto futures = job.start([&](Group& group) {
      return gossips[group.rank()].average_async({{xs[group.rank()], "int8", "x"}});
    });
    job.loop->run_for(moment);
    moment % 2ms == 0ms ? job.network.kill(2) : job.network.freeze(2);
    for (const int rank : {1, 3}) {
      EXPECT_CONTAINS(message_of<PeerLostError>([&] { gossips[rank].wait(futures[rank]); }),
                      "lost rank 2");
      EXPECT_TRUE(gossips[rank].streams().state_dict().streams.empty());
    }
    const Future next = gossips[0].average_async({{xs[0]}});
    EXPECT_CONTAINS(message_of<PeerLostError>([&] { gossips[0].wait(next); }), "lost rank 2");
  }
}

TEST(Gossip, WithoutTheCheckATimeoutNamesThePeer) {
  Simulation job(2, {.timeout = 60s});
  auto gossips = make_gossips(job, topology::ring(2));
  Floats x(3, 1);
  const AverageOptions expecting{.round = topology::Round{1, {{0, 1}}, Weights()}, .check = false};
  EXPECT_CONTAINS(message_of<TimeoutError>([&] { gossips[1].average({x}, expecting); }),
                  "for rank 0 in average");
}

TEST(Window, PushSumConservesMassInAnyOrder) {
  for (const char* codec : {"none", "int4", "sign"}) {
    Simulation job(12, {.chunk_bytes = 256}, kSlowLinks);
    const Topology graph = topology::exponential(12, 3);
    auto gossips = make_gossips(job, graph);
    auto xs = job.data(300);
    const auto mean = mean_of(xs);
    auto windows = make_windows(gossips, xs, {.zero_init = true, .push_sum = true});
    std::mt19937 engine(1);
    for (int event = 0; event < 1500; ++event) {
      const int rank = static_cast<int>(engine() % 12);
      const auto [self, peers] = graph.send_weights(rank);
      windows[rank].accumulate_async(
          xs[rank],
          {.peers = peers, .self_weight = self, .codec = codec, .require_mutex = event % 3 == 0});
      windows[rank].collect_async();
      job.loop->run_for(engine() % 9 * 1ms);
    }
    for (int pass = 0; pass < 2; ++pass)
      job.run([&](Group& group) { return windows[group.rank()].collect_async(); });

    double total = 0;
    for (const Window& window : windows) total += window.p();
    EXPECT_NEAR(total, 12, 1e-9) << codec;
    const auto after = mean_of(xs);
    EXPECT_LT(relative_squared_error(Floats(after.begin(), after.end()), mean), 1e-9) << codec;
    for (float& value : xs[7]) value /= windows[7].p();
    EXPECT_LT(relative_squared_error(xs[7], mean), codec == std::string("sign") ? 0.1 : 1e-6)
        << codec;
    job.run([&](Group& group) { return windows[group.rank()].free_async(); });
    EXPECT_TRUE(gossips[0].windows().empty());
  }
}

TEST(Window, AnInterruptedWriteHasNoEffect) {
  Simulation job(2, {.chunk_bytes = 1024}, {.bytes_per_second = 1e5});
  auto gossips = make_gossips(job, topology::ring(2));
  auto xs = job.data(10'000);
  const Floats before = xs[0];
  auto windows = make_windows(gossips, xs, {.zero_init = true});
  windows[1].accumulate_async(xs[1]);
  job.loop->run_for(200ms);
  job.network.kill(1);
  job.loop->run_for(1s);
  EXPECT_CONTAINS(message_of<PeerLostError>([&] { windows[0].update(); }), "lost rank 1");
  windows[0].collect();
  EXPECT_EQ(xs[0], before);
}

TEST(Window, WaitersAcquireALockOnceItIsReleased) {
  Simulation job(4, {}, {.latency = 1ms});
  auto gossips = make_gossips(job, topology::fully_connected(4));
  auto xs = job.data(23);
  auto windows = make_windows(gossips, xs);
  const auto which_ranks_block = [&](const LockOptions& held, const LockOptions& wanted) {
    windows[0].wait(windows[0].lock_async(held));
    const std::vector futures{windows[1].lock_async(wanted), windows[2].lock_async(wanted)};
    job.loop->run_for(50ms);
    const std::vector early{futures[0].done(), futures[1].done()};
    job.loop->run_for(960ms);
    EXPECT_EQ(early, std::vector({futures[0].done(), futures[1].done()}));
    windows[0].unlock_async(held);
    job.loop->run_for(50ms);
    for (const int rank : {1, 2}) {
      EXPECT_TRUE(futures[rank - 1].done());
      windows[rank].wait(windows[rank].unlock_async(wanted));
    }
    return std::pair(!early[0], !early[1]);
  };
  EXPECT_EQ(which_ranks_block({.for_self = true}, {}), std::pair(true, true));
  EXPECT_EQ(which_ranks_block({std::vector{1}, true}, {std::vector{0}}), std::pair(true, false));
}

TEST(Window, ATransferThatTimesOutOnALockLosesNothing) {
  Simulation job(2, {.timeout = 5s});
  auto gossips = make_gossips(job, topology::ring(2));
  auto xs = job.data(500);
  const auto before = xs;
  auto windows = make_windows(gossips, xs, {.zero_init = true, .push_sum = true});
  const TransferOptions half{Weights{{0, 0.5}}, 0.5, "int4", {}, {}, true};
  windows[0].wait(windows[0].lock_async({.for_self = true}));
  EXPECT_CONTAINS(message_of<TimeoutError>([&] { windows[1].accumulate(xs[1], half); }),
                  "which rank 0 holds");
  EXPECT_EQ(xs, before);
  EXPECT_EQ(windows[1].p(), 1);

  windows[0].unlock_async({.for_self = true});
  windows[1].accumulate(xs[1], half);
  windows[0].collect();
  EXPECT_EQ(windows[0].p(), 1.5);
  for (std::size_t i = 0; i < 500; ++i)
    EXPECT_NEAR(xs[0][i] + xs[1][i], before[0][i] + before[1][i], 1e-5);
}

// While paused, buffers every frame that a rank sends, as if the rank's process were stopped.
class PausableTransport final : public Forwarding {
 public:
  using Forwarding::Forwarding;

  void pause() { held_.emplace(); }
  void resume() {
    const auto held = std::exchange(held_, std::nullopt);
    for (const auto& [peer, frame] : *held) inner_->send(peer, frame);
    inner_->flush();
  }

  void send(int peer, Frame frame) override {
    if (!held_) return inner_->send(peer, std::move(frame));
    held_->emplace_back(peer, std::move(frame));
  }

 private:
  std::optional<std::vector<std::pair<int, Frame>>> held_;
};

TEST(Window, APauseLongerThanTheTimeoutLosesNoMass) {
  PausableTransport* target = nullptr;
  Simulation job(2, {.timeout = 3s, .heartbeat_timeout = 10s}, {}, [&](Endpoint& endpoint) {
    if (endpoint.rank != 1) return;
    auto pausable = std::make_unique<PausableTransport>(std::move(endpoint.transport));
    target = pausable.get();
    endpoint.transport = std::move(pausable);
  });
  auto gossips = make_gossips(job, topology::ring(2));
  auto xs = job.data(3);
  auto windows = make_windows(gossips, xs, {.zero_init = true, .push_sum = true});
  target->pause();
  const Future pushed = windows[0].accumulate_async(xs[0], {Weights{{1, 0.5}}, 0.5});
  job.loop->run_for(5s);
  EXPECT_FALSE(pushed.done());
  target->resume();
  windows[0].wait(pushed);
  windows[1].collect();
  EXPECT_EQ(windows[0].p(), 0.5);
  EXPECT_EQ(windows[1].p(), 1.5);
}

TEST(Window, MayBeDestroyedBeforeOrAfterItsGroupCloses) {
  Simulation job(2, {}, kSlowLinks);
  auto gossips = make_gossips(job, topology::ring(2));
  auto xs = job.data(50'000);
  auto windows = make_windows(gossips, xs);
  const Future interrupted = windows[1].put_async(xs[1]);
  job.loop->run_for(50ms);
  windows.pop_back();
  EXPECT_CONTAINS(message_of<std::invalid_argument>([&] { interrupted.wait(); }), "has been freed");
  EXPECT_CONTAINS(message_of<MismatchError>([&] { windows[0].get(); }), "no longer exists");

  job.ranks[0].close();
  EXPECT_EQ(windows[0].versions().size(), 1);
  EXPECT_CONTAINS(message_of<std::invalid_argument>([&] { windows[0].update(); }), "closed");
}

TEST(Window, ClosingAGroupLetsItsWritesArrive) {
  Simulation job(2, {}, kSlowLinks);
  auto gossips = make_gossips(job, topology::ring(2));
  auto xs = job.data(200'000);
  auto windows = make_windows(gossips, xs);
  windows[1].put_async(xs[1]);
  job.ranks[1].close();
  windows[0].update({.round = topology::Round{0, {{1, 1}}}});
  EXPECT_EQ(xs[0], xs[1]);
}

}  // namespace
}  // namespace thinwire::test
