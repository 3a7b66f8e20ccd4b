// `ParameterStore`: its setup, keys, optimizers and barriers.

#include "thinwire/store/store.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "collective/planner.h"
#include "core/maps.h"
#include "core/require.h"
#include "store/server.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::BarrierNeeds;
using kv::Call;
using kv::KeyEntry;
using kv::Opcode;
using kv::ShardRange;

// Fills in the defaults, and checks the options against the group.
StoreOptions completed(StoreOptions options, const Group& group) {
  const int workers = options.workers.emplace(options.workers.value_or(group.size()));
  require(workers > group.rank() && workers <= group.size(),
          "the workers are the group's first ranks, and this must be one of them");
  require(!options.staleness || options.mode == StoreMode::kAsync, "staleness is for async mode");
  std::vector<int>& servers = options.servers;
  if (servers.empty()) {
    servers.resize(workers < group.size() ? group.size() - workers : workers);
    std::iota(servers.begin(), servers.end(), group.size() - std::ssize(servers));
  }
  std::sort(servers.begin(), servers.end());
  require(servers.front() >= 0 && servers.back() < group.size() &&
              std::adjacent_find(servers.begin(), servers.end()) == servers.end(),
          cat("the servers must be different ranks of the ", group.size(), " in the group"));
  require(workers == group.size() || servers.front() >= workers,
          "beside dedicated servers, no worker can be a server");
  return options;
}

std::string describe(const StoreOptions& options) {
  return cat("ParameterStore in ", options.mode == StoreMode::kSync ? "sync" : "async", " mode",
             options.staleness ? cat(" with staleness ", *options.staleness) : "", " for ",
             *options.workers, " workers, sharded above ", options.shard_above, " on ",
             describe_ranks(options.servers));
}

kv::Message barrier_request(const std::string& barrier_id, const std::string& description,
                            BarrierNeeds needs, Buffer payload = {}) {
  return {serialize(Opcode::kBarrier, barrier_id, description, needs), std::move(payload)};
}

}  // namespace

StoreKey::StoreKey(std::int64_t number) : text(cat(number)) {}

StoreKey::StoreKey(const std::string& name) : text(cat("'", name, "'")) {
  check_key(name);
  for (std::string_view rest = name; !rest.empty(); rest.remove_prefix(character_length(rest)))
    require(character_length(rest) != 0, "a key must be UTF-8");
}

ParameterStore::State::State(const Group& given_group, StoreOptions given_options)
    : group(given_group.state()),
      rank(given_group.rank()),
      options(completed(std::move(given_options), given_group)) {
  {
    const auto guard = group->lock_open();
    const std::uint64_t address = std::exchange(group->next_address, group->next_address + 2);
    client = std::make_shared<kv::Client>(address + 1, address);
    const bool serves = std::ranges::binary_search(options.servers, rank);
    const bool dedicated = *options.workers < group->context.size;
    group->loop->post([=, client = client, scheduler = group->scheduler, rank = rank,
                       size = group->context.size] {
      RpcService& service = scheduler->service();
      client->attach(service);
      service.open(address + 1, client);
      if (serves) service.open(address, std::make_shared<kv::Server>(service, address, rank, size));
      if (dedicated) client->start();
    });
    if (!dedicated) {  // No request may be sent before every rank has opened its server.
      Plan barrier = plan_barrier(group->context, cat("ParameterStore number ", address));
      barrier->on_end = [client = client] { client->start(); };
      group->start(std::move(barrier));
    }
  }
  const kv::StoreConfig config{*options.workers, options.mode == StoreMode::kSync,
                               options.staleness.value_or(~std::uint64_t{0}),
                               group->options.timeout};
  const Call call = begin_call("connect", "", {.exclusive = true});
  for (const int server : options.servers) {
    call.send({server, {serialize(Opcode::kHello, "", config)}});
    call.send({server, barrier_request("", describe(options), BarrierNeeds::kNothing)});
  }
  ready = call.future();
}

std::unique_lock<BlockingMutex> ParameterStore::State::lock(bool beside_push) {
  group->check_process();
  std::unique_lock guard(mutex);
  require(!closed, "the store is closed");
  if (finish_push && !beside_push) std::exchange(finish_push, nullptr)();
  std::erase_if(pending_inits, [this](const std::string& key) {
    const Future& init_future = *entries.at(key).init_future;
    const bool done = init_future.done();
    if (done && kv::has_failed(init_future)) entries.erase(key);
    return done;
  });
  return guard;
}

kv::LogicalTime ParameterStore::State::write_time() const {
  return {barriers->count, pushes - barriers->pushes_before_last};
}

kv::LogicalTime ParameterStore::State::optimizer_time() const {
  kv::LogicalTime now = write_time();
  if (options.mode == StoreMode::kAsync) now.pushes = std::min<std::uint64_t>(now.pushes, 1);
  return now;
}

Call ParameterStore::State::begin_call(std::string_view name, const std::string& key,
                                       kv::RequestBatch batch) {
  batch.activity = trace::Activity(name, key);
  return {group, client, next_call_id++, std::move(batch)};
}

KeyEntry& ParameterStore::State::entry(const StoreKey& key) {
  const auto found = entries.find(key.text);
  if (found == entries.end())
    throw std::invalid_argument(
        cat("the store has no key ", printable(key.text), ": init it first"));
  if (std::ranges::count(pending_inits, key.text) != 0)
    throw std::invalid_argument(cat("the init of key ", printable(key.text), " has not ended"));
  return found->second;
}

KeyEntry& ParameterStore::State::add_entry(const std::string& key, const kv::Partitioning& layout,
                                           const Call& call) {
  KeyEntry& entry =
      entries.try_emplace(key, key, layout, options, group->options.seed, rank).first->second;
  entry.init_future = call.future();
  pending_inits.push_back(key);
  call.post([size = entry.layout.max_payload_size(entry.layout.rows)](
                kv::Client& rpc_client, auto /*id*/) { rpc_client.allow_payload_size(size); });
  if (rank != 0) return entry;
  for (const ShardRange& shard : entry.shards) {
    ByteWriter header;
    put_partitioning(header.put(Opcode::kDeclare).put_text(key), entry.layout).put(shard.sections);
    for (const ShardRange& other : entry.shards) header.put<std::int32_t>(other.server);
    call.send({shard.server, {header.take()}});
  }
  return entry;
}

Future ParameterStore::State::init(const StoreKey& key, const kv::Partitioning& layout,
                                   const std::string& description_suffix,
                                   const std::function<void(const KeyEntry&, const Call&)>& fill) {
  const auto guard = lock();
  require(layout.dtype != DType::kBool, "booleans cannot be summed: store them as integers");
  require(!entries.contains(key.text), cat("the store already has key ", printable(key.text)));
  const Call call = begin_call("init", key.text);
  const std::string description =
      cat("init of key ", key.text, " as ", layout.describe(), description_suffix);
  const KeyEntry& entry = add_entry(key.text, layout, call);
  if (rank == 0) fill(entry, call);
  // The barrier runs on all servers, because workers that disagree on the shape would also disagree
  // on which servers hold the key.
  for (const int server : options.servers) {
    const bool holds = std::ranges::count(entry.shards, server, &ShardRange::server) != 0;
    call.send({server, barrier_request(key.text, description,
                                       holds ? BarrierNeeds::kKey : BarrierNeeds::kWorker0)});
  }
  return call.future();
}

Future ParameterStore::State::barrier(const std::string& description, const Buffer& payload,
                                      std::shared_ptr<Buffer> worker0_payload) {
  const auto count = [barriers = barriers, pushes = pushes] {
    barriers->pushes_before_last = pushes;
    ++barriers->count;
  };
  const Call call = begin_call(description, "", {.exclusive = true, .on_success = count});
  const BarrierNeeds needs = worker0_payload ? BarrierNeeds::kWorker0 : BarrierNeeds::kNothing;
  call.send({options.servers[0], barrier_request("", description, needs, payload),
             [worker0_payload = std::move(worker0_payload)](const kv::Message& response) {
               if (worker0_payload) *worker0_payload = response.payload;
             }});
  return call.future();
}

Future ParameterStore::State::request_optimizers(
    const kv::Optimizers& optimizers, bool is_partial,
    std::shared_ptr<kv::Optimizers> current_optimizers) {
  const kv::Message request{
      serialize(Opcode::kSetOptimizer, "", is_partial, optimizers, optimizer_time())};
  const auto on_response = [current_optimizers =
                                std::move(current_optimizers)](const kv::Message& response) {
    ByteReader reader(response.header, "answer of a server");
    if (const auto error = reader.get_text(); !error.empty())
      throw std::invalid_argument(printable(error));
    if (current_optimizers) *current_optimizers = get<kv::Optimizers>(reader);
  };
  const Call call = begin_call("set_optimizer", "", {.exclusive = true});
  for (const int server : options.servers) call.send({server, request, on_response});
  return call.future();
}

ParameterStore::ParameterStore(const Group& group, StoreOptions options)
    : state_(std::make_unique<State>(group, std::move(options))) {}

ParameterStore::ParameterStore(ParameterStore&&) noexcept = default;

ParameterStore& ParameterStore::operator=(ParameterStore&& other) noexcept {
  const ParameterStore previous(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

ParameterStore::~ParameterStore() {
  if (!state_) return;
  try {
    const auto guard = state_->group->lock();
    state_->group->run_on_loop([this] {
      state_->client->detach(std::make_exception_ptr(Error("the store was dropped during a call")));
    });
  } catch (const std::exception&) {
    [[maybe_unused]] const State* leaked = state_.release();  // A forked child has no event loop.
  }
}

Future ParameterStore::ready() const { return *state_->ready; }
const StoreOptions& ParameterStore::options() const { return state_->options; }

std::vector<std::string> ParameterStore::keys() const {
  const auto guard = state_->lock();
  return keys_of(state_->entries);
}

KeyInfo ParameterStore::info(const StoreKey& key) const {
  const auto guard = state_->lock(/*beside_push=*/true);
  const KeyEntry& entry = state_->entry(key);
  KeyInfo info{entry.layout.dtype, entry.layout.shape, {}, entry.pushes};
  for (const ShardRange& shard : entry.shards) info.servers.push_back(shard.server);
  return info;
}

Future ParameterStore::init_async(const StoreKey& key, const TensorView& x) {
  return state_->init(
      key, {x.dtype(), x.shape()}, "", [&](const KeyEntry& entry, const Call& call) {
        std::optional<Array> packed;
        if (!x.contiguous() || !x.place().on_host())
          copy_values(packed.emplace(x.dtype(), x.shape(), Place()).view(), x);
        for_each_piece(entry.shards, [&](const ShardRange& shard, std::uint64_t piece) {
          const TensorView values = entry.layout.piece(packed ? packed->view() : x, piece);
          const Buffer payload =
              RpcService::allocate(values.count() * item_size(accumulator_dtype(x.dtype())));
          copy_values({payload.data(), accumulator_dtype(x.dtype()), values.shape()}, values);
          const auto header =
              serialize(Opcode::kWrite, key.text, piece, kv::StateInfo(), kv::WriteHeader());
          call.send({shard.server, {header, payload}});
        });
      });
}

Future ParameterStore::init_normal_async(const StoreKey& key, DType dtype, const Shape& shape,
                                         double deviation) {
  require(deviation >= 0 && std::isfinite(deviation),
          "the standard deviation must be finite, and from 0 up");
  require(deviation == 0 || is_floating(dtype), "only floating-point values can be drawn");
  const std::string description_suffix = cat(" with deviation ", static_cast<float>(deviation));
  return state_->init(
      key, {dtype, shape}, description_suffix, [&](const KeyEntry& entry, const Call& call) {
        if (deviation == 0) return;
        // A server responds to its peers only between requests, so each request is small. But all
        // requests wait in this worker's memory, so their number is bounded.
        constexpr std::size_t kMaxRequests = 4096;
        for (const ShardRange& shard : entry.shards) {
          const auto [first, count] = shard.pieces;
          const std::size_t stride = 1 + count / kMaxRequests;
          for (std::size_t done = 0; done < count; done += stride) {
            const Range pieces{first + done, std::min(stride, count - done)};
            call.send({shard.server,
                       {serialize(Opcode::kFill, key.text, pieces, entry.seed, deviation)}});
          }
        }
      });
}

Future ParameterStore::set_optimizer_async(const Optimizer& optimizer,
                                           const std::vector<StoreKey>& keys) {
  const auto guard = state_->lock();
  kv::Optimizers optimizers;
  const Optimizer completed = optimizer.completed();
  for (const StoreKey& key : keys) optimizers[state_->entry(key).key] = completed;
  if (keys.empty()) optimizers[""] = completed;
  return state_->request_optimizers(optimizers, /*is_partial=*/false);
}

Future ParameterStore::update_optimizer_async(const std::map<std::string, double>& settings,
                                              const std::vector<StoreKey>& keys) {
  const auto guard = state_->lock();
  kv::Optimizers optimizers;
  for (const StoreKey& key : keys) optimizers[state_->entry(key).key].settings = settings;
  if (keys.empty()) optimizers[""].settings = settings;
  return state_->request_optimizers(optimizers, /*is_partial=*/true);
}

Future ParameterStore::barrier_async() {
  const auto guard = state_->lock();
  return state_->barrier("barrier");
}

Future ParameterStore::fence_async(const StoreKey& key) {
  const auto guard = state_->lock();
  require(options().mode == StoreMode::kSync, "a fence is for sync mode");
  const std::string barrier_id = cat("fence ", state_->entry(key).pushes, " of ", key.text);
  const Call call = state_->begin_call("fence", "");
  call.send({options().servers[0], barrier_request(barrier_id, "fence", BarrierNeeds::kNothing)});
  return call.future();
}

Future ParameterStore::close_async() {
  const auto guard = state_->lock();
  state_->closed = true;
  const Call call =
      state_->begin_call("close", "", {.exclusive = true, .fail_on_server_loss = false});
  for (const int server : state_->options.servers)
    call.send({server, {serialize(Opcode::kLeave, "")}});
  return call.future();
}

void ParameterStore::wait(const Future& future) const { state_->waiter_or_default({})(future); }

}  // namespace thinwire
