#include "thinwire/store/store.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "collective/planner.h"
#include "core/require.h"
#include "store/server.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Call;
using kv::Entry;
using kv::Need;
using kv::Share;
using kv::Verb;

constexpr std::size_t kMaxKeyLength = 1024;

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

kv::Message meeting(const std::string& topic, const std::string& title, Need need,
                    Buffer body = {}) {
  return {serialize(Verb::kMeet, topic, title, need), std::move(body)};
}

}  // namespace

StoreKey::StoreKey(std::int64_t number) : text(cat(number)) {}

StoreKey::StoreKey(const std::string& name) : text(cat("'", name, "'")) {
  require(name.size() <= kMaxKeyLength, "a key has at most 1024 bytes");
  for (std::string_view rest = name; !rest.empty(); rest.remove_prefix(character_length(rest)))
    require(character_length(rest) != 0, "a key must be UTF-8");
}

ParameterStore::State::State(const Group& given_group, StoreOptions given)
    : group(given_group.state()),
      rank(given_group.rank()),
      options(completed(std::move(given), given_group)) {
  {
    const auto held = group->lock_open();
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
      if (dedicated) client->begin();
    });
    if (!dedicated) {  // Nobody may ask a server before it is there.
      Plan barrier = plan_barrier(group->context, cat("ParameterStore number ", address));
      barrier->on_end = [client = client] { client->begin(); };
      group->start(std::move(barrier));
    }
  }
  const kv::Terms terms{*options.workers, options.mode == StoreMode::kSync,
                        options.staleness.value_or(~std::uint64_t{0}), group->options.timeout};
  const Call call = begin("connect", "", {.after_earlier = true});
  for (const int server : options.servers) {
    call.send({server, {serialize(Verb::kHello, "", terms)}});
    call.send({server, meeting("", describe(options), Need::kNothing)});
  }
  ready = call.future();
}

std::unique_lock<std::mutex> ParameterStore::State::lock() {
  group->check_process();
  std::unique_lock held(mutex);
  require(!closed, "the store is closed");
  std::erase_if(unsure, [this](const std::string& key) {
    const Future& made = *entries.at(key).made;
    const bool done = made.done();
    if (done && kv::has_failed(made)) entries.erase(key);
    return done;
  });
  return held;
}

kv::Epoch ParameterStore::State::write_epoch() const {
  return {barriers->count, pushes - barriers->pushes_before_last};
}

kv::Epoch ParameterStore::State::epoch() const {
  kv::Epoch now = write_epoch();
  if (options.mode == StoreMode::kAsync) now.pushes = std::min<std::uint64_t>(now.pushes, 1);
  return now;
}

Call ParameterStore::State::begin(std::string_view name, const std::string& key,
                                  kv::Errand errand) {
  errand.activity = trace::Activity(name, key);
  return {group, client, calls++, std::move(errand)};
}

Entry& ParameterStore::State::entry(const StoreKey& key) {
  const auto found = entries.find(key.text);
  if (found == entries.end())
    throw std::invalid_argument(
        cat("the store has no key ", printable(key.text), ": init it first"));
  if (std::ranges::count(unsure, key.text) != 0)
    throw std::invalid_argument(cat("the init of key ", printable(key.text), " has not ended"));
  return found->second;
}

Entry& ParameterStore::State::add_entry(const std::string& key, const kv::Cuts& cuts,
                                        const Call& call) {
  Entry& entry =
      entries.try_emplace(key, key, cuts, options, group->options.seed, rank).first->second;
  entry.made = call.future();
  unsure.push_back(key);
  call.post([size = entry.cuts.largest_body(entry.cuts.rows)](kv::Client& own, auto /*number*/) {
    own.expect_bodies_of(size);
  });
  if (rank != 0) return entry;
  for (const Share& share : entry.shares) {
    ByteWriter header;
    put_cuts(header.put(Verb::kDeclare).put_text(key), entry.cuts).put(share.sections);
    for (const Share& other : entry.shares) header.put<std::int32_t>(other.server);
    call.send({share.server, {header.take()}});
  }
  return entry;
}

Future ParameterStore::State::init(const StoreKey& key, const kv::Cuts& cuts,
                                   const std::string& how,
                                   const std::function<void(const Entry&, const Call&)>& fill) {
  const auto held = lock();
  require(cuts.dtype != DType::kBool, "booleans cannot be summed: store them as integers");
  require(!entries.contains(key.text), cat("the store already has key ", printable(key.text)));
  const Call call = begin("init", key.text);
  const std::string title = cat("init of key ", key.text, " as ", cuts.describe(), how);
  const Entry& entry = add_entry(key.text, cuts, call);
  if (rank == 0) fill(entry, call);
  // On all servers, as workers that disagree on the shape would disagree on which hold it.
  for (const int server : options.servers) {
    const bool holds = std::ranges::count(entry.shares, server, &Share::server) != 0;
    call.send({server, meeting(key.text, title, holds ? Need::kKey : Need::kFirstWorker)});
  }
  return call.future();
}

Future ParameterStore::State::meet(const std::string& title, const Buffer& body,
                                   std::shared_ptr<Buffer> heard) {
  const auto count = [barriers = barriers, pushes = pushes] {
    barriers->pushes_before_last = pushes;
    ++barriers->count;
  };
  const Call call = begin(title, "", {.after_earlier = true, .finish = count});
  const Need need = heard ? Need::kFirstWorker : Need::kNothing;
  call.send({options.servers[0], meeting("", title, need, body),
             [heard = std::move(heard)](const kv::Message& answer) {
               if (heard) *heard = answer.body;
             }});
  return call.future();
}

Future ParameterStore::State::optimize(const kv::Optimizers& given, bool changes,
                                       std::shared_ptr<kv::Optimizers> in_force) {
  const kv::Message request{serialize(Verb::kOptimize, "", changes, given, epoch())};
  const auto on_answer = [in_force = std::move(in_force)](const kv::Message& answer) {
    ByteReader reader(answer.header, "answer of a server");
    if (const auto mistake = reader.get_text(); !mistake.empty())
      throw std::invalid_argument(printable(mistake));
    if (in_force) *in_force = get<kv::Optimizers>(reader);
  };
  const Call call = begin("set_optimizer", "", {.after_earlier = true});
  for (const int server : options.servers) call.send({server, request, on_answer});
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
    const auto held = state_->group->lock();
    state_->group->run_on_loop([this] {
      state_->client->detach(std::make_exception_ptr(Error("the store was dropped during a call")));
    });
  } catch (const std::exception&) {
    [[maybe_unused]] const State* leaked = state_.release();  // In a forked child.
  }
}

Future ParameterStore::ready() const { return *state_->ready; }
const StoreOptions& ParameterStore::options() const { return state_->options; }

std::vector<std::string> ParameterStore::keys() const {
  const auto held = state_->lock();
  std::vector<std::string> keys;
  keys.reserve(state_->entries.size());
  for (const auto& [key, entry] : state_->entries) keys.push_back(key);
  return keys;
}

KeyInfo ParameterStore::info(const StoreKey& key) const {
  const auto held = state_->lock();
  const Entry& entry = state_->entry(key);
  KeyInfo info{entry.cuts.dtype, entry.cuts.shape, {}, entry.pushes};
  for (const Share& share : entry.shares) info.servers.push_back(share.server);
  return info;
}

Future ParameterStore::init_async(const StoreKey& key, const TensorView& x) {
  return state_->init(key, {x.dtype(), x.shape()}, "", [&](const Entry& entry, const Call& call) {
    std::optional<Array> packed;
    if (!x.contiguous() || !x.place().on_host())
      copy_values(packed.emplace(x.dtype(), x.shape(), Place()).view(), x);
    for_each_piece(entry.shares, [&](const Share& share, std::uint64_t piece) {
      const TensorView values = entry.cuts.piece(packed ? packed->view() : x, piece);
      const Buffer body = RpcService::allocate(values.count() * item_size(wide(x.dtype())));
      copy_values({body.data(), wide(x.dtype()), values.shape()}, values);
      const auto header = serialize(Verb::kWrite, key.text, piece, kv::Saved(), kv::WriteTag());
      call.send({share.server, {header, body}});
    });
  });
}

Future ParameterStore::init_normal_async(const StoreKey& key, DType dtype, const Shape& shape,
                                         double deviation) {
  require(deviation >= 0 && std::isfinite(deviation),
          "the standard deviation must be finite, and from 0 up");
  require(deviation == 0 || is_floating(dtype), "only floating-point values can be drawn");
  const std::string how = cat(" with deviation ", static_cast<float>(deviation));
  return state_->init(key, {dtype, shape}, how, [&](const Entry& entry, const Call& call) {
    if (deviation == 0) return;
    // A server answers its peers only between requests, and all of these wait in memory here.
    constexpr std::size_t kMostRequests = 4096;
    for (const Share& share : entry.shares) {
      const auto [first, count] = share.pieces;
      const std::size_t stride = 1 + count / kMostRequests;
      for (std::size_t done = 0; done < count; done += stride) {
        const Range pieces{first + done, std::min(stride, count - done)};
        call.send(
            {share.server, {serialize(Verb::kFill, key.text, pieces, entry.seed, deviation)}});
      }
    }
  });
}

Future ParameterStore::set_optimizer_async(const Optimizer& optimizer,
                                           const std::vector<StoreKey>& keys) {
  const auto held = state_->lock();
  kv::Optimizers given;
  const Optimizer whole = optimizer.completed();
  for (const StoreKey& key : keys) given[state_->entry(key).key] = whole;
  if (keys.empty()) given[""] = whole;
  return state_->optimize(given, /*changes=*/false);
}

Future ParameterStore::update_optimizer_async(const std::map<std::string, double>& settings,
                                              const std::vector<StoreKey>& keys) {
  const auto held = state_->lock();
  kv::Optimizers given;
  for (const StoreKey& key : keys) given[state_->entry(key).key].settings = settings;
  if (keys.empty()) given[""].settings = settings;
  return state_->optimize(given, /*changes=*/true);
}

Future ParameterStore::barrier_async() {
  const auto held = state_->lock();
  return state_->meet("barrier");
}

Future ParameterStore::fence_async(const StoreKey& key) {
  const auto held = state_->lock();
  require(options().mode == StoreMode::kSync, "a fence is for sync mode");
  const std::string topic = cat("fence ", state_->entry(key).pushes, " of ", key.text);
  const Call call = state_->begin("fence", "");
  call.send({options().servers[0], meeting(topic, "fence", Need::kNothing)});
  return call.future();
}

Future ParameterStore::close_async() {
  const auto held = state_->lock();
  state_->closed = true;
  const Call call = state_->begin("close", "", {.after_earlier = true, .minds_losses = false});
  for (const int server : state_->options.servers)
    call.send({server, {serialize(Verb::kLeave, "")}});
  return call.future();
}

void ParameterStore::wait(const Future& future) const { state_->or_wait({})(future); }

}  // namespace thinwire
