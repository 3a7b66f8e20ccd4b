// The parameter store in simulated time.

#include "support.h"
#include "transport/service.h"

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

// Workers, and after them dedicated servers.
struct Cluster : Simulation {
  Cluster(int workers, int servers, StoreOptions options, const LinkModel& links = {},
          const std::function<void(Endpoint&)>& adapt = {})
      : Simulation(workers + servers, {.timeout = 60s}, links, adapt) {
    options.workers = workers;
    for (Group& group : ranks) {
      if (group.rank() < workers) stores.emplace_back(group, options);
      if (group.rank() >= workers) served.push_back(serve_stores(group, workers));
    }
    all([](ParameterStore& store, int /*rank*/) { return store.ready(); });
  }

  template <class Start>
  void all(Start start_one) {
    std::vector<Future> futures;
    futures.reserve(stores.size());
    for (ParameterStore& store : stores) futures.push_back(start_one(store, futures.size()));
    for (const Future& future : futures) stores[0].wait(future);
  }

  void init(const StoreKey& key, const Shape& shape) {
    all([&](auto& store, int /*rank*/) {
      return store.init_normal_async(key, DType::kFloat32, shape, 0);
    });
    stores[0].set_optimizer({"add"});
  }

  template <class Work>
  double seconds_of(Work work) {
    const Duration before = loop->now();
    work();
    return std::chrono::duration<double>(loop->now() - before).count();
  }

  std::vector<ParameterStore> stores;
  std::vector<Future> served;
};

TEST(Store, SumsInOrderOfRankWhateverTheOrderOfArrival) {
  constexpr std::size_t kCount = 300'000;
  for (const std::uint64_t seed : {1, 2}) {
    Cluster job(12, 5, {.shard_above = 0}, {.jitter = 50ms, .bytes_per_second = 1e7, .seed = seed});
    job.init("w", {kCount});
    auto xs = job.data(kCount);
    Floats expected = xs[0];
    for (int rank = 1; rank < 12; ++rank) {
      for (std::size_t i = 0; i < kCount; ++i) expected[i] += xs[rank][i];
    }
    job.all([&](ParameterStore& store, int rank) {
      store.push("w", {xs[rank]});
      return store.pull_async("w", {xs[rank]});
    });
    for (int rank = 0; rank < 12; ++rank) EXPECT_EQ(xs[rank], expected);
    job.all([](ParameterStore& store, int /*rank*/) { return store.close_async(); });
    for (int rank = 0; rank < 12; ++rank) job.ranks[rank].close();
    for (const Future& future : job.served) job.ranks.back().wait(future);
  }
}

TEST(Store, APullFlowsBackWhileItsPushIsStillLeaving) {
  Cluster job(1, 1, {}, {.bytes_per_second = 1e7});
  Floats x(2'500'000, 1);
  job.init("w", {std::ssize(x)});
  const double seconds = job.seconds_of([&] {
    job.stores[0].push("w", {x});
    job.stores[0].pull("w", x);
  });
  EXPECT_GT(seconds, 1);
  EXPECT_LT(seconds, 1.15);
}

TEST(Store, AHigherPriorityOvertakesOtherKeys) {
  for (const int priority : {0, 1}) {
    Cluster job(1, 1, {}, {.bytes_per_second = 1e7});
    Floats large(2'500'000, 1);
    Floats small(10, 1);
    job.init("large", {std::ssize(large)});
    job.init("small", {std::ssize(small)});
    ParameterStore& store = job.stores[0];
    const double seconds = job.seconds_of([&] {
      store.push("large", {large});
      store.push("small", {small}, {.priority = priority});
      store.pull("small", small, {.priority = priority});
    });
    EXPECT_EQ(seconds < 0.1, priority == 1) << seconds;
  }
}

TEST(Store, RowsCostTheSameInAnyTable) {
  const auto bytes_for = [](std::int64_t table) {
    Cluster job(2, 2, {});
    job.init(1, {table, 16});
    std::vector<std::int64_t> rows(100);
    for (std::int64_t i = 0; i < 100; ++i) rows[i] = i * (table / 100);
    Floats values(1600, 1);
    const TensorView view(values.data(), DType::kFloat32, {100, 16});
    const auto before = job.ranks[0].stats().bytes_sent_to;
    job.all(
        [&](ParameterStore& store, int /*rank*/) { return store.push_rows(1, rows, view).future; });
    job.stores[0].wait(job.stores[0].pull_rows_async(1, rows, view));
    EXPECT_EQ(values, Floats(1600, 2));
    const auto after = job.ranks[0].stats().bytes_sent_to;
    return after[2] + after[3] - before[2] - before[3];
  };
  EXPECT_EQ(bytes_for(100'000), bytes_for(10'000'000));
}

// Sends every request that has a body of one frame twice.
class Stutter final : public Transport {
 public:
  Stutter(std::unique_ptr<Transport> inner, int& repeats)
      : inner_(std::move(inner)), repeats_(repeats) {}

  void send(int peer, Frame frame) override {
    inner_->send(peer, frame);
    if (frame.tag != Service::kRequests) return;
    const std::string_view text(reinterpret_cast<const char*>(frame.body.data()),
                                frame.body.size());
    if (text.starts_with("TWT")) {
      inner_->send(peer, head_);
      inner_->send(peer, frame);
      ++repeats_;
    }
    head_ = std::move(frame);
  }
  void start(Receiver& receiver, const BufferPool& pool) override { inner_->start(receiver, pool); }
  void flush() override { inner_->flush(); }
  void disconnect(int peer) override { inner_->disconnect(peer); }
  Counters counters(int peer) override { return inner_->counters(peer); }

 private:
  std::unique_ptr<Transport> inner_;
  int& repeats_;
  Frame head_;
};

TEST(Store, ARepeatedMessageCountsOnce) {
  for (const StoreMode mode : {StoreMode::kSync, StoreMode::kAsync}) {
    int repeats = 0;
    Cluster job(2, 1, {.mode = mode}, {}, [&](Endpoint& endpoint) {
      endpoint.transport = std::make_unique<Stutter>(std::move(endpoint.transport), repeats);
    });
    Floats x(5, 1);
    job.init("w", {5});
    for (int round = 0; round < 3; ++round)
      job.all([&](ParameterStore& store, int /*rank*/) {
        return store.push("w", {x}, {"fp16"}).future;
      });
    job.stores[1].pull("w", x);
    EXPECT_EQ(repeats, 6);
    EXPECT_EQ(x, Floats(5, 6));
  }
}

TEST(Store, ALossAtAnyMomentIsNamed) {
  for (Duration moment = 0ms; moment < 100ms; moment += 9ms) {
    for (const int victim : {1, 3}) {
      Cluster job(2, 2, {.shard_above = 0}, {.latency = 1ms, .bytes_per_second = 5e6});
      auto xs = job.data(500'000);
      job.init("w", {500'000});
      for (const int rank : {0, 1}) job.stores[rank].push("w", {xs[rank]});
      const Future pulled = job.stores[0].pull_async("w", {xs[0]});
      job.loop->run_for(moment);
      moment % 2ms == 0ms ? job.network.kill(victim) : job.network.freeze(victim);
      EXPECT_CONTAINS(message_of<PeerLostError>([&] { job.stores[0].wait(pulled); }),
                      "lost rank " + std::to_string(victim));
    }
  }
}

TEST(Store, AWorkerMayWaitForLongWhileAnotherMakesProgress) {
  Cluster job(2, 1, {.mode = StoreMode::kAsync});
  job.init("w", {4});
  const Future waiting = job.stores[0].barrier_async();
  for (int push = 0; push < 10; ++push) {  // Five timeouts in all.
    job.stores[1].wait(job.stores[1].push("w", {job.data(4)[0]}).future);
    job.loop->run_for(30s);
  }
  ASSERT_FALSE(waiting.done());
  job.stores[1].barrier();
  job.stores[0].wait(waiting);
}

TEST(Store, DroppingItFailsItsCalls) {
  Cluster job(2, 0, {});
  Floats x(5);
  job.init("w", {5});
  job.stores[1].push("w", {x});
  const Future pulled = job.stores[1].pull_async("w", {x});
  job.stores.pop_back();
  EXPECT_CONTAINS(message_of<Error>([&] { pulled.wait(); }), "dropped");
}

}  // namespace
}  // namespace thinwire::test
