#include "scenarios.h"

#include <algorithm>

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

TensorView matrix(Floats& values) {
  return {values.data(),
          DType::kFloat32,
          {std::ssize(values) / ScenarioJob::kColumns, ScenarioJob::kColumns}};
}

// Returns a part whose input is the worker's `x` and whose output is its `out`.
Part part(Worker& worker, const char* codec, std::size_t out_count) {
  worker.out.resize(out_count);
  return {matrix(worker.x), codec, "x", matrix(worker.out)};
}
Part part(Worker& worker, const char* codec) { return part(worker, codec, worker.x.size()); }

auto all_reduce(const char* codec) {
  return [codec](Worker& worker) {
    worker.wait(worker.group.all_reduce_async({part(worker, codec)}));
  };
}

void reduce_scatter(Worker& worker) {
  worker.out.resize(worker.x.size() / worker.group.size());
  worker.wait(worker.group.reduce_scatter_async({{worker.x, "int4+ef", "x", worker.out}}));
}

void broadcast(Worker& worker) {
  worker.wait(worker.group.broadcast_async(part(worker, "int8+ef"), 1));
}

void all_gather(Worker& worker) {
  worker.out.resize(worker.x.size() * worker.group.size());
  worker.wait(worker.group.all_gather_async({{worker.x, "topk+ef", "x", worker.out}}));
}

void all_to_all(Worker& worker) {
  worker.wait(worker.group.all_to_all_async(part(worker, "eden4")));
}

void barrier(Worker& worker) { worker.wait(worker.group.barrier_async()); }

void send_and_receive(Worker& worker) {
  const int partner = worker.group.rank() ^ 1;
  if (partner == worker.group.size()) return;
  const Part both = part(worker, "int8+ef");
  worker.wait(partner % 2 == 1 ? worker.group.send_async({both.x, both.codec, "x"}, partner)
                               : worker.group.recv_async(*both.out, partner));
}

void split(Worker& worker) {
  const int rank = worker.group.rank();
  const Group& subgroup =
      worker.subgroups.emplace_back(*worker.group.split(rank % 2, -rank, worker.waiter()));
  worker.out = {static_cast<float>(subgroup.rank()), static_cast<float>(subgroup.size())};
}

void average(Worker& worker) { worker.wait(worker.gossip->average_async({part(worker, "eden4")})); }

void average_with_one_peer(Worker& worker) {
  const topology::Round round =
      topology::one_peer_exponential(worker.group.size(), worker.group.rank(), 1);
  worker.wait(worker.gossip->average_async({part(worker, "int8")}, {.round = round}));
}

void average_hosts(Worker& worker) {
  worker.wait(worker.gossip->hierarchical_average_async({part(worker, "int8")}));
}

void average_in_pairs(Worker& worker) {
  if (const int partner = worker.group.rank() ^ 1; partner < worker.group.size())
    worker.wait(worker.gossip->pair_average_async({part(worker, "int4")}, partner));
}

void gather_neighbours(Worker& worker) {
  const std::size_t sources = worker.gossip->topology().sources(worker.group.rank()).size();
  worker.wait(worker.gossip->all_gather_async(part(worker, "fp16", sources * worker.x.size())));
}

void set_topology(Worker& worker) {
  worker.wait(worker.gossip->set_topology_async(topology::star(worker.group.size())));
}

void make_and_free_window(Worker& worker) {
  Window window = worker.gossip->window("w", worker.x);
  worker.wait(window.ready());
  worker.wait(window.free_async());
}

void put(Worker& worker) { worker.wait(worker.window->put_async(worker.x, {.codec = "int4"})); }

void accumulate(Worker& worker) {
  worker.wait(worker.window->accumulate_async(worker.x, {.codec = "int4", .require_mutex = true}));
}

void accumulate_shares(Worker& worker) {
  const auto [self, peers] = worker.gossip->topology().send_weights(worker.group.rank());
  worker.wait(worker.window->accumulate_async(worker.x, {peers, self}));
}

void get(Worker& worker) { worker.wait(worker.window->get_async({.codec = "int8"})); }

void lock_and_unlock(Worker& worker) {
  const LockOptions options{.for_self = worker.group.rank() == 0};
  worker.wait(worker.window->lock_async(options));
  worker.wait(worker.window->unlock_async(options));
}

void init_key(Worker& worker) {
  const auto key = static_cast<int>(worker.store->keys().size());
  worker.wait(worker.store->init_async(key, worker.x));
}

auto push(const char* codec) {
  return [codec](Worker& worker) {
    worker.wait(worker.store->push("w", {matrix(worker.x)}, {codec}).future);
  };
}

auto pull(const char* codec) {
  return [codec](Worker& worker) {
    worker.wait(worker.store->pull_async("w", {*part(worker, codec).out}, {codec}));
  };
}

void push_rows(Worker& worker) {
  const std::vector<std::int64_t> rows{7, worker.group.rank(), 7};
  worker.wait(worker.store->push_rows("w", rows, matrix(worker.x).rows(0, 3), {"int4+ef"}).future);
}

void pull_rows(Worker& worker) {
  const TensorView out = *part(worker, "none", 2 * ScenarioJob::kColumns).out;
  worker.wait(worker.store->pull_rows_async("w", {1, 20}, out, {"int8"}));
}

void set_optimizer(Worker& worker) { worker.wait(worker.store->set_optimizer_async({"adagrad"})); }

void store_barrier(Worker& worker) { worker.wait(worker.store->barrier_async()); }

void save(Worker& worker) {
  if (worker.group.rank() == 0) worker.store->save(worker.file, worker.waiter());
}

void load(Worker& worker) { worker.store->load(worker.file, worker.waiter()); }

int choose_group_size(const Scenario& scenario, unsigned seed) {
  const int size = static_cast<int>(2 + (seed + 1) % 4);
  return scenario.pattern == Pattern::kTwoLevels ? 4 + size / 4 * 2 : size;
}

GroupOptions make_group_options(const Scenario& scenario, unsigned seed) {
  GroupOptions options{
      .timeout = 60s, .heartbeat_timeout = 10s, .seed = seed, .chunk_bytes = 10 * scenario.rows};
  if (scenario.pattern == Pattern::kTwoLevels) options.ranks_per_host = 2;
  return options;
}

}  // namespace

const std::vector<Scenario>& scenarios() {
  static const std::vector<Scenario> all{
      {"all_reduce", Pattern::kGroup, all_reduce("int4+ef")},
      {"all_reduce_exact", Pattern::kGroup, all_reduce("none"), 8},
      {"all_reduce_lossless", Pattern::kGroup, all_reduce("lossless")},
      {"all_reduce_low_rank", Pattern::kGroup, all_reduce("lowrank:rank=2,factors=int8")},
      {"all_reduce_two_levels", Pattern::kTwoLevels, all_reduce("eden2+ef"), 8},
      {"reduce_scatter", Pattern::kGroup, reduce_scatter},
      {"reduce_scatter_two_levels", Pattern::kTwoLevels, reduce_scatter, 8},
      {"broadcast", Pattern::kGroup, broadcast},
      {"all_gather", Pattern::kGroup, all_gather},
      {"all_to_all", Pattern::kGroup, all_to_all},
      {"barrier", Pattern::kGroup, barrier},
      {"send", Pattern::kGroup, send_and_receive},
      {"split", Pattern::kGroup, split},
      {"gossip_average", Pattern::kGossip, average},
      {"gossip_one_peer", Pattern::kGossip, average_with_one_peer},
      {"gossip_hierarchical", Pattern::kTwoLevels, average_hosts, 8},
      {"gossip_pairs", Pattern::kGossip, average_in_pairs},
      {"gossip_all_gather", Pattern::kGossip, gather_neighbours, 8},
      {"gossip_set_topology", Pattern::kGossip, set_topology},
      {"window_make_and_free", Pattern::kGossip, make_and_free_window},
      {"window_put", Pattern::kWindow, put},
      {"window_accumulate", Pattern::kWindow, accumulate},
      {"window_push_sum", Pattern::kPushSum, accumulate_shares},
      {"window_get", Pattern::kWindow, get},
      {"window_lock", Pattern::kWindow, lock_and_unlock},
      {"store_init", Pattern::kSyncStore, init_key},
      {"store_push", Pattern::kSyncStore, push("int4+ef")},
      {"store_push_spread", Pattern::kSyncStore, push("threshold2"), 1500},
      {"store_push_async", Pattern::kAsyncStore, push("sign+ef")},
      {"store_push_rows", Pattern::kSyncStore, push_rows},
      {"store_pull", Pattern::kSyncStore, pull("none")},
      {"store_pull_differences", Pattern::kAsyncStore, pull("int4")},
      {"store_pull_rows", Pattern::kSyncStore, pull_rows},
      {"store_set_optimizer", Pattern::kSyncStore, set_optimizer},
      {"store_barrier", Pattern::kSyncStore, store_barrier},
      {"store_barrier_async", Pattern::kAsyncStore, store_barrier},
      {"store_save", Pattern::kSyncStore, save},
      {"store_load", Pattern::kSyncStore, load},
  };
  return all;
}

const Scenario& find_scenario(std::string_view name) {
  return *std::ranges::find(scenarios(), name, &Scenario::name);
}

void Worker::hand_over(bool to_worker) {
  std::unique_lock lock(mutex_);
  worker_running_ = to_worker;
  changed_.notify_one();
  if (to_worker || !end_time) changed_.wait(lock, [&] { return worker_running_ != to_worker; });
}

void Worker::wait(const Future& future) {
  awaited_ = future;
  hand_over(false);
  future.wait();
}

StateDict Worker::state() const {
  if (store) return store->state_dict();
  if (window) return window->state_dict();
  StateDict state = group.streams().state_dict();
  for (auto& [key, record] : Gossip(*gossip).streams().state_dict().streams)
    state.streams["gossip " + key] = record;
  return state;
}

void Worker::load(const StateDict& state) {
  if (store) return store->load_state_dict(state);
  if (window) return window->load_state_dict(state);
  StateDict group_state{state.seed};
  StateDict gossip_state{state.seed};
  for (const auto& [key, record] : state.streams)
    (key.starts_with("gossip ") ? gossip_state.streams[key.substr(7)] : group_state.streams[key]) =
        record;
  group.streams().load_state_dict(group_state);
  gossip->streams().load_state_dict(gossip_state);
}

ScenarioJob::ScenarioJob(const Scenario& scenario, unsigned seed)
    : ScenarioJob(scenario, seed, std::make_shared<FrameInterceptor::Hook>()) {}

ScenarioJob::ScenarioJob(const Scenario& scenario, unsigned seed,
                         const std::shared_ptr<FrameInterceptor::Hook>& frame_hook)
    : Simulation(
          choose_group_size(scenario, seed), make_group_options(scenario, seed),
          {.latency = 1ms, .jitter = 2ms, .bytes_per_second = 1e4 * scenario.rows, .seed = seed},
          [frame_hook](Endpoint& endpoint) {
            endpoint.transport = std::make_unique<FrameInterceptor>(
                std::move(endpoint.transport), endpoint.rank, *endpoint.loop, frame_hook);
          }),
      frame_hook(frame_hook),
      scenario_(scenario) {
  const int size = static_cast<int>(ranks.size());
  const int worker_count = size - (scenario.pattern == Pattern::kAsyncStore ? 1 : 0);
  auto values = data(size * scenario.rows * kColumns, seed);
  for (int rank = 0; rank < worker_count; ++rank) {
    Worker& worker = workers.emplace_back(ranks[rank]);
    worker.x = std::move(values[rank]);
    worker.file = file_.path;
  }
  if (worker_count < size) served_ = serve_stores(ranks.back(), worker_count);
  run_on_workers([this](Worker& worker) { set_up(worker); });
  for (const Worker& worker : workers) {
    if (worker.error) std::rethrow_exception(worker.error);
  }
  loop->run_for(100ms);  // Lets the first pings pass.
}

ScenarioJob::~ScenarioJob() { *frame_hook = nullptr; }

void ScenarioJob::set_up(Worker& worker) const {
  const Pattern pattern = scenario_.pattern;
  if (pattern == Pattern::kSyncStore || pattern == Pattern::kAsyncStore) {
    const StoreMode mode = pattern == Pattern::kSyncStore ? StoreMode::kSync : StoreMode::kAsync;
    ParameterStore& store = worker.store.emplace(
        worker.group,
        StoreOptions{.mode = mode, .workers = static_cast<int>(workers.size()), .shard_above = 0});
    worker.wait(store.init_async("w", matrix(worker.x)));
    worker.wait(store.set_optimizer_async({"sgd", {{"lr", 0.1}, {"momentum", 0.9}}}));
    if (scenario_.name == std::string("store_load")) save(worker);
    return store_barrier(worker);
  }
  Gossip& gossip = worker.gossip.emplace(worker.group, topology::ring(worker.group.size()));
  worker.wait(gossip.ready());
  if (pattern == Pattern::kTwoLevels)
    worker.wait(gossip.set_host_topology_async(topology::ring(worker.group.size() / 2)));
  if (pattern == Pattern::kWindow || pattern == Pattern::kPushSum) {
    worker.is_push_sum = pattern == Pattern::kPushSum;
    worker.window = gossip.window("x", worker.x, {true, worker.is_push_sum});
    worker.wait(worker.window->ready());
  }
}

void ScenarioJob::run_on_workers(const std::function<void(Worker&)>& program) {
  const Duration start = loop->now();
  for (Worker& worker : workers) {
    worker.error = nullptr;
    worker.end_time.reset();
    std::unique_lock lock(worker.mutex_);
    worker.worker_running_ = true;
    worker.thread_ = std::jthread([&] {
      try {
        program(worker);
      } catch (const std::exception&) {
        worker.error = std::current_exception();
      }
      worker.end_time = loop->now();
      worker.hand_over(false);
    });
    worker.changed_.wait(lock, [&] { return !worker.worker_running_; });
  }
  while (!std::ranges::all_of(workers, [](const Worker& it) { return it.end_time.has_value(); })) {
    if (loop->now() - start > 10min) {
      std::fprintf(stderr, "%s hangs\n", scenario_.name);
      std::abort();
    }
    loop->run_for(500us + (loop->now() - start) / 50);
    for (Worker& worker : workers) {
      while (!worker.end_time && worker.awaited_->done()) worker.hand_over(true);
    }
  }
}

}  // namespace thinwire::test
