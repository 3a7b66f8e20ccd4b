// Outages and frozen ranks under the default options, in simulated time.

#include <gmock/gmock.h>

#include "support.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr LinkModel kLinks{.latency = 1ms, .bytes_per_second = 1e6};

// A simulation that records rank 0's warnings.
struct JobWithWarnings : Simulation {
  explicit JobWithWarnings(int size, const GroupOptions& options = {},
                           const std::shared_ptr<std::vector<std::string>>& recorded =
                               std::make_shared<std::vector<std::string>>())
      : Simulation(size, options, kLinks,
                   [recorded](Endpoint& endpoint) {
                     if (endpoint.rank != 0) return;
                     endpoint.warn = [recorded](const std::string& text) {
                       recorded->push_back(text);
                     };
                   }),
        warnings(*recorded) {}

  const std::vector<std::string>& warnings;
};

TEST(Silence, AnOutageShorterThanTheTimeoutOnlyDelaysACollective) {
  const auto inputs = Simulation(3).data(200'000);
  std::vector<double> sum(inputs[0].size());
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = inputs[0][i] + inputs[1][i] + inputs[2][i];

  for (const Duration outage : {8s, 60s, 1790s}) {
    JobWithWarnings job(3);
    auto data = inputs;
    job.network.interrupt(1, outage);
    job.run([&](Group& group) { return group.all_reduce_async({{data[group.rank()]}}); });
    EXPECT_GE(job.loop->now(), outage);
    for (const Floats& result : data) EXPECT_LT(relative_squared_error(result, sum), 1e-12);
    job.loop->run_for(1s);
    if (outage < 10s) {
      EXPECT_THAT(job.warnings, IsEmpty());
    } else {
      EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("rank 1 silent for 10 s"),
                                            HasSubstr("hears from rank 1 again")));
    }
  }
}

TEST(Silence, AFrozenRankIsReportedAfterTenSecondsAndLostAtTheTimeout) {
  JobWithWarnings job(3, {.timeout = 60s});
  job.network.freeze(1);
  const Future futures[] = {job.ranks[0].barrier_async(), job.ranks[2].barrier_async()};
  job.loop->run_for(9s);
  EXPECT_THAT(job.warnings, IsEmpty());
  job.loop->run_for(2s);
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("rank 1 silent for 10 s")));
  job.loop->run_for(48s);
  for (const Future& future : futures) EXPECT_FALSE(future.done());
  job.loop->run_for(2s);
  for (const Future& future : futures) {
    ASSERT_TRUE(future.done());
    EXPECT_CONTAINS(message_of<PeerLostError>([&] { future.wait(); }),
                    "lost rank 1: it has been silent");
  }
}

TEST(Silence, ARankThatFreezesWhileItIsLateIsLostAndNotMerelyLate) {
  Simulation job(2, {.timeout = 60s});
  const Future future = job.ranks[0].barrier_async();
  job.loop->run_for(40s);
  job.network.freeze(1);
  EXPECT_CONTAINS(message_of<PeerLostError>([&] { job.ranks[0].wait(future); }), "silent");
  EXPECT_LT(job.loop->now(), 70s);
}

TEST(Silence, TheTimeoutCountsOnlyWhileTheRankIsNeeded) {
  Simulation job(2, {.timeout = 60s});
  job.network.interrupt(1, 300s);
  job.loop->run_for(250s);
  job.run([](Group& group) { return group.barrier_async(); });
  EXPECT_GE(job.loop->now(), 300s);
}

TEST(Silence, TrafficWithOtherRanksDoesNotPostponeTheTimeout) {
  Simulation job(3, {.timeout = 60s});
  auto data = job.data(10);
  Floats never_sent(10);
  job.network.freeze(1);
  const Future future = job.ranks[0].recv_async(never_sent, 1);
  while (job.loop->now() < 55s) {
    const Future received = job.ranks[0].recv_async(data[0], 2);
    job.ranks[2].send({data[2]}, 0);
    job.ranks[0].wait(received);
    job.loop->run_for(5s);
  }
  EXPECT_CONTAINS(message_of<PeerLostError>([&] { job.ranks[0].wait(future); }), "lost rank 1");
  EXPECT_LT(job.loop->now(), 62s);
}

TEST(Silence, AnExplicitHeartbeatTimeoutAppliesEvenIfTheRankIsNotNeeded) {
  for (const Duration limit : {2s, 45s}) {
    JobWithWarnings job(2, {.heartbeat_timeout = limit});
    job.network.freeze(1);
    job.loop->run_for(limit * 11 / 10);
    const Future future = job.ranks[0].barrier_async();
    job.loop->run_for(1ms);
    ASSERT_TRUE(future.done());
    EXPECT_THROW(future.wait(), PeerLostError);
    EXPECT_EQ(job.warnings.size(), limit > 10s ? 1 : 0);
  }
}

// An event loop whose clock can jump, as it does when a process is stopped and then continued.
class StoppableLoop final : public EventLoop {
 public:
  Duration now() const override { return inner.now() + stopped_for; }
  void post(Task task) override { inner.post(std::move(task)); }
  void post_after(Duration delay, Task task) override { inner.post_after(delay, std::move(task)); }
  void await(const Future& future) override { inner.await(future); }

  SimulatedLoop inner;
  Duration stopped_for{};
};

TEST(Silence, TimeInWhichTheWholeJobWasStoppedDoesNotCount) {
  const auto loop = std::make_shared<StoppableLoop>();
  MemoryNetwork network(loop, 2);
  Group first(network.endpoint(0), {.heartbeat_timeout = 1s});
  Group second(network.endpoint(1), {.heartbeat_timeout = 1s});
  network.interrupt(1, 500ms);
  loop->inner.run_for(200ms);
  loop->stopped_for = 1h;
  loop->inner.run_for(2s);
  second.barrier_async();
  EXPECT_NO_THROW(first.barrier());
}

TEST(Silence, ClosingDuringAnOutageWaitsUntilThePeerHasTheData) {
  Simulation job(2, {}, kLinks);
  auto data = job.data(100);
  job.loop->run_for(1s);
  job.network.interrupt(1, 100s);
  job.ranks[0].send_async({data[0]}, 1);
  const Future closed = job.ranks[0].close_async();
  job.ranks[1].recv(data[1], 0);
  EXPECT_EQ(data[1], data[0]);
  job.loop->run_for(1s);
  EXPECT_TRUE(closed.done());
}

TEST(Silence, ClosingWaitsForAFrozenRankOnlyIfItMayLackData) {
  for (const bool lacks_data : {false, true}) {
    Simulation job(2, {.timeout = 60s}, kLinks);
    job.run([](Group& group) { return group.barrier_async(); });
    job.loop->run_for(1s);
    job.network.freeze(1);
    auto data = job.data(10);
    if (lacks_data) job.ranks[0].send({data[0]}, 1);
    const Future closed = job.ranks[0].close_async();
    job.loop->run_for(11s);
    EXPECT_EQ(closed.done(), !lacks_data);
    job.loop->run_for(50s);
    EXPECT_TRUE(closed.done());
  }
}

TEST(Silence, AWindowOutlastsAnOutageAndLosesAFrozenRankAtTheTimeout) {
  Simulation job(3, {.timeout = 600s}, kLinks);
  auto xs = job.data(10);
  std::vector<Gossip> gossips;
  std::vector<Window> windows;
  for (const Group& group : job.ranks) {
    gossips.emplace_back(group, topology::ring(3));
    windows.push_back(gossips.back().window("w", xs[group.rank()], {}));
  }
  for (const Window& window : windows) window.wait(window.ready());

  job.network.interrupt(2, 590s);
  windows[0].put(xs[0]);
  job.network.freeze(2);
  const Duration frozen = job.loop->now();
  EXPECT_CONTAINS(message_of<PeerLostError>([&] { windows[0].put(xs[0]); }), "lost rank 2");
  EXPECT_LT(job.loop->now() - frozen, 602s);
  windows[0].put(xs[0], {.peers = Weights{{1, 1.0}}});
  EXPECT_EQ(windows[1].versions().at(0), 3);
}

TEST(Silence, AStoreOutlastsAnOutageOfAWorkerOrAServer) {
  for (const StoreMode mode : {StoreMode::kSync, StoreMode::kAsync}) {
    for (const int workers : {2, 3}) {  // With a dedicated server, and with all ranks serving.
      for (const int victim : {1, 2}) {
        Simulation job(3, {}, kLinks);
        if (workers == 2) serve_stores(job.ranks[2], workers);
        std::vector<ParameterStore> stores;
        stores.reserve(workers);
        for (int rank = 0; rank < workers; ++rank)
          stores.emplace_back(job.ranks[rank], StoreOptions{.mode = mode, .workers = workers});
        const auto run_on_workers = [&](auto start) {
          std::vector<Future> futures(stores.size(), stores[0].ready());
          std::ranges::transform(stores, futures.begin(), start);
          for (const Future& future : futures) stores[0].wait(future);
        };
        run_on_workers(
            [](auto& store) { return store.init_normal_async("w", DType::kFloat32, {4}, 0); });
        run_on_workers([](auto& store) { return store.set_optimizer_async({"add"}); });

        Floats x(4, 1);
        job.network.interrupt(victim, 300s);
        run_on_workers([&](auto& store) { return store.push("w", {x}).future; });
        const Future early = stores[0].barrier_async();  // A server now holds a request.
        job.loop->run_for(1s);
        job.network.interrupt(2, 300s);
        run_on_workers(
            [&](auto& store) { return &store == stores.data() ? early : store.barrier_async(); });
        stores[0].pull("w", x);
        EXPECT_EQ(x, Floats(4, workers));
      }
    }
  }
}

// Two workers, and a dedicated server that adds their pushes to the key "w".
struct AsyncJob : Simulation {
  explicit AsyncJob(const GroupOptions& options) : Simulation(3, options, kLinks) {
    serve_stores(ranks[2], 2);
    for (const int rank : {0, 1})
      stores.emplace_back(ranks[rank], StoreOptions{.mode = StoreMode::kAsync, .workers = 2});
    for (ParameterStore& store : stores) store.init_normal_async("w", DType::kFloat32, {4}, 0);
    stores[0].set_optimizer({"add"});
    loop->run_for(1s);
  }

  std::vector<ParameterStore> stores;
};

TEST(Silence, AnAsyncWorkerContinuesAfterAnOutageThatHeldUpOnlyABarrier) {
  AsyncJob job({});
  const Floats ones(4, 1);
  const Floats tens(4, 10);
  Floats seen(4);
  job.network.interrupt(1, 60s);
  const Push delayed = job.stores[1].push("w", {tens});
  for (int step = 1; step <= 3; ++step) {
    job.stores[0].push("w", {ones});
    job.stores[0].pull("w", seen);
    EXPECT_EQ(seen, Floats(4, step));
    job.loop->run_for(10s);
  }
  EXPECT_FALSE(delayed.future.done());

  const Future waiting = job.stores[0].barrier_async();
  job.stores[1].barrier();
  job.stores[0].wait(waiting);
  job.stores[1].pull("w", seen);
  EXPECT_EQ(seen, Floats(4, 13));
}

TEST(Silence, AnAsyncStoreGoesOnWithoutAFrozenWorkerAfterEitherTimeout) {
  for (const GroupOptions& options : {GroupOptions{.timeout = 60s}, {.heartbeat_timeout = 60s}}) {
    AsyncJob job(options);
    job.network.freeze(1);
    job.loop->run_for(5s);
    job.stores[0].barrier();
    EXPECT_GT(job.loop->now(), 60s);
    EXPECT_LT(job.loop->now(), 63s);
  }
}

}  // namespace
}  // namespace thinwire::test
