#include "scenes.h"

#include <algorithm>

namespace thinwire::test {
namespace {

using namespace std::chrono_literals;

TensorView matrix(Floats& values) {
  return {values.data(), DType::kFloat32, {std::ssize(values) / Job::kColumns, Job::kColumns}};
}

// From `x`, into `out`.
Part part(Actor& actor, const char* codec, std::size_t out_count) {
  actor.out.resize(out_count);
  return {matrix(actor.x), codec, "x", matrix(actor.out)};
}
Part part(Actor& actor, const char* codec) { return part(actor, codec, actor.x.size()); }

auto all_reduce(const char* codec) {
  return [codec](Actor& actor) { actor.wait(actor.group.all_reduce_async({part(actor, codec)})); };
}

void reduce_scatter(Actor& actor) {
  actor.out.resize(actor.x.size() / actor.group.size());
  actor.wait(actor.group.reduce_scatter_async({{actor.x, "int4+ef", "x", actor.out}}));
}

void broadcast(Actor& actor) { actor.wait(actor.group.broadcast_async(part(actor, "int8+ef"), 1)); }

void all_gather(Actor& actor) {
  actor.out.resize(actor.x.size() * actor.group.size());
  actor.wait(actor.group.all_gather_async({{actor.x, "topk+ef", "x", actor.out}}));
}

void all_to_all(Actor& actor) { actor.wait(actor.group.all_to_all_async(part(actor, "eden4"))); }

void barrier(Actor& actor) { actor.wait(actor.group.barrier_async()); }

void send_and_receive(Actor& actor) {
  const int partner = actor.group.rank() ^ 1;
  if (partner == actor.group.size()) return;
  const Part both = part(actor, "int8+ef");
  actor.wait(partner % 2 == 1 ? actor.group.send_async({both.x, both.codec, "x"}, partner)
                              : actor.group.recv_async(*both.out, partner));
}

void split(Actor& actor) {
  const int rank = actor.group.rank();
  const Group& half =
      actor.halves.emplace_back(*actor.group.split(rank % 2, -rank, actor.waiter()));
  actor.out = {static_cast<float>(half.rank()), static_cast<float>(half.size())};
}

void average(Actor& actor) { actor.wait(actor.gossip->average_async({part(actor, "eden4")})); }

void average_with_one_peer(Actor& actor) {
  const topology::Round round =
      topology::one_peer_exponential(actor.group.size(), actor.group.rank(), 1);
  actor.wait(actor.gossip->average_async({part(actor, "int8")}, {.round = round}));
}

void average_hosts(Actor& actor) {
  actor.wait(actor.gossip->hierarchical_average_async({part(actor, "int8")}));
}

void average_in_pairs(Actor& actor) {
  if (const int partner = actor.group.rank() ^ 1; partner < actor.group.size())
    actor.wait(actor.gossip->pair_average_async({part(actor, "int4")}, partner));
}

void gather_neighbours(Actor& actor) {
  const std::size_t sources = actor.gossip->topology().sources(actor.group.rank()).size();
  actor.wait(actor.gossip->all_gather_async(part(actor, "fp16", sources * actor.x.size())));
}

void set_topology(Actor& actor) {
  actor.wait(actor.gossip->set_topology_async(topology::star(actor.group.size())));
}

void make_and_free_window(Actor& actor) {
  Window window = actor.gossip->window("w", actor.x);
  actor.wait(window.ready());
  actor.wait(window.free_async());
}

void put(Actor& actor) { actor.wait(actor.window->put_async(actor.x, {.codec = "int4"})); }

void accumulate(Actor& actor) {
  actor.wait(actor.window->accumulate_async(actor.x, {.codec = "int4", .require_mutex = true}));
}

void accumulate_shares(Actor& actor) {
  const auto [self, peers] = actor.gossip->topology().send_weights(actor.group.rank());
  actor.wait(actor.window->accumulate_async(actor.x, {peers, self}));
}

void get(Actor& actor) { actor.wait(actor.window->get_async({.codec = "int8"})); }

void lock_and_unlock(Actor& actor) {
  const LockOptions options{.for_self = actor.group.rank() == 0};
  actor.wait(actor.window->lock_async(options));
  actor.wait(actor.window->unlock_async(options));
}

void init_key(Actor& actor) {
  const auto key = static_cast<int>(actor.store->keys().size());
  actor.wait(actor.store->init_async(key, actor.x));
}

auto push(const char* codec) {
  return [codec](Actor& actor) {
    actor.wait(actor.store->push("w", {matrix(actor.x)}, {codec}).future);
  };
}

auto pull(const char* codec) {
  return [codec](Actor& actor) {
    actor.wait(actor.store->pull_async("w", {*part(actor, codec).out}, {codec}));
  };
}

void push_rows(Actor& actor) {
  const std::vector<std::int64_t> rows{7, actor.group.rank(), 7};
  actor.wait(actor.store->push_rows("w", rows, matrix(actor.x).rows(0, 3), {"int4+ef"}).future);
}

void pull_rows(Actor& actor) {
  const TensorView out = *part(actor, "none", 2 * Job::kColumns).out;
  actor.wait(actor.store->pull_rows_async("w", {1, 20}, out, {"int8"}));
}

void set_optimizer(Actor& actor) { actor.wait(actor.store->set_optimizer_async({"adagrad"})); }

void meet(Actor& actor) { actor.wait(actor.store->barrier_async()); }

void save(Actor& actor) {
  if (actor.group.rank() == 0) actor.store->save(actor.file, actor.waiter());
}

void load(Actor& actor) { actor.store->load(actor.file, actor.waiter()); }

int size_for(const Scene& scene, unsigned seed) {
  const int size = static_cast<int>(2 + (seed + 1) % 4);
  return scene.pattern == Pattern::kTwoLevels ? 4 + size / 4 * 2 : size;
}

GroupOptions options_for(const Scene& scene, unsigned seed) {
  GroupOptions options{
      .timeout = 60s, .heartbeat_timeout = 10s, .seed = seed, .chunk_bytes = 10 * scene.rows};
  if (scene.pattern == Pattern::kTwoLevels) options.ranks_per_host = 2;
  return options;
}

}  // namespace

const std::vector<Scene>& scenes() {
  static const std::vector<Scene> all{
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
      {"store_barrier", Pattern::kSyncStore, meet},
      {"store_barrier_async", Pattern::kAsyncStore, meet},
      {"store_save", Pattern::kSyncStore, save},
      {"store_load", Pattern::kSyncStore, load},
  };
  return all;
}

const Scene& scene_named(std::string_view name) {
  return *std::ranges::find(scenes(), name, &Scene::name);
}

void Actor::pass_turn(bool to_actor) {
  std::unique_lock held(mutex_);
  actors_turn_ = to_actor;
  changed_.notify_one();
  if (to_actor || !ended) changed_.wait(held, [&] { return actors_turn_ != to_actor; });
}

void Actor::wait(const Future& future) {
  awaited_ = future;
  pass_turn(false);
  future.wait();
}

StateDict Actor::state() const {
  if (store) return store->state_dict();
  if (window) return window->state_dict();
  StateDict state = group.streams().state_dict();
  for (auto& [key, record] : Gossip(*gossip).streams().state_dict().streams)
    state.streams["gossip " + key] = record;
  return state;
}

void Actor::load(const StateDict& state) {
  if (store) return store->load_state_dict(state);
  if (window) return window->load_state_dict(state);
  StateDict own{state.seed};
  StateDict gossips{state.seed};
  for (const auto& [key, record] : state.streams)
    (key.starts_with("gossip ") ? gossips.streams[key.substr(7)] : own.streams[key]) = record;
  group.streams().load_state_dict(own);
  gossip->streams().load_state_dict(gossips);
}

Job::Job(const Scene& scene, unsigned seed) : Job(scene, seed, std::make_shared<Tap::Watcher>()) {}

Job::Job(const Scene& scene, unsigned seed, const std::shared_ptr<Tap::Watcher>& watcher)
    : Simulation(
          size_for(scene, seed), options_for(scene, seed),
          {.latency = 1ms, .jitter = 2ms, .bytes_per_second = 1e4 * scene.rows, .seed = seed},
          [watcher](Endpoint& endpoint) {
            endpoint.transport = std::make_unique<Tap>(std::move(endpoint.transport), endpoint.rank,
                                                       *endpoint.loop, watcher);
          }),
      watcher(watcher),
      scene_(scene) {
  const int size = static_cast<int>(ranks.size());
  const int workers = size - (scene.pattern == Pattern::kAsyncStore ? 1 : 0);
  auto values = data(size * scene.rows * kColumns, seed);
  for (int rank = 0; rank < workers; ++rank) {
    Actor& actor = actors.emplace_back(ranks[rank]);
    actor.x = std::move(values[rank]);
    actor.file = file_.path;
  }
  if (workers < size) served_ = serve_stores(ranks.back(), workers);
  play([this](Actor& actor) { set_up(actor); });
  for (const Actor& actor : actors) {
    if (actor.error) std::rethrow_exception(actor.error);
  }
  loop->run_for(100ms);  // For the first pings.
}

Job::~Job() { *watcher = nullptr; }

void Job::set_up(Actor& actor) const {
  const Pattern pattern = scene_.pattern;
  if (pattern == Pattern::kSyncStore || pattern == Pattern::kAsyncStore) {
    const StoreMode mode = pattern == Pattern::kSyncStore ? StoreMode::kSync : StoreMode::kAsync;
    ParameterStore& store = actor.store.emplace(
        actor.group,
        StoreOptions{.mode = mode, .workers = static_cast<int>(actors.size()), .shard_above = 0});
    actor.wait(store.init_async("w", matrix(actor.x)));
    actor.wait(store.set_optimizer_async({"sgd", {{"lr", 0.1}, {"momentum", 0.9}}}));
    if (scene_.name == std::string("store_load")) save(actor);
    return meet(actor);
  }
  Gossip& gossip = actor.gossip.emplace(actor.group, topology::ring(actor.group.size()));
  actor.wait(gossip.ready());
  if (pattern == Pattern::kTwoLevels)
    actor.wait(gossip.set_host_topology_async(topology::ring(actor.group.size() / 2)));
  if (pattern == Pattern::kWindow || pattern == Pattern::kPushSum) {
    actor.has_p = pattern == Pattern::kPushSum;
    actor.window = gossip.window("x", actor.x, {true, actor.has_p});
    actor.wait(actor.window->ready());
  }
}

void Job::play(const std::function<void(Actor&)>& act) {
  const Duration start = loop->now();
  for (Actor& actor : actors) {
    actor.error = nullptr;
    actor.ended.reset();
    std::unique_lock held(actor.mutex_);
    actor.actors_turn_ = true;
    actor.thread_ = std::jthread([&] {
      try {
        act(actor);
      } catch (const std::exception&) {
        actor.error = std::current_exception();
      }
      actor.ended = loop->now();
      actor.pass_turn(false);
    });
    actor.changed_.wait(held, [&] { return !actor.actors_turn_; });
  }
  while (!std::ranges::all_of(actors, [](const Actor& it) { return it.ended.has_value(); })) {
    if (loop->now() - start > 10min) {
      std::fprintf(stderr, "%s hangs\n", scene_.name);
      std::abort();
    }
    loop->run_for(500us + (loop->now() - start) / 50);
    for (Actor& actor : actors) {
      while (!actor.ended && actor.awaited_->done()) actor.pass_turn(true);
    }
  }
}

}  // namespace thinwire::test
