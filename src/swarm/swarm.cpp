// Implements `Swarm`: it posts calls from any thread to the `Node` on the event loop, and returns
// the results through futures.

#include "thinwire/swarm/swarm.h"

#include <unistd.h>

#include <mutex>
#include <stdexcept>

#include "core/require.h"
#include "swarm/node.h"
#include "swarm/options.h"

namespace thinwire {

using p2p::Node;

// The state shared between the callers' threads and the event loop.
struct Swarm::State : std::enable_shared_from_this<State> {
  template <class Result>
  using Finish = std::function<void(Result, const std::exception_ptr&)>;

  // `busy` is true while a round under the key is running.
  struct KeyEntry {
    p2p::KeyState key_state;
    bool busy = false;
  };

  std::unique_lock<std::mutex> lock() {
    if (process != ::getpid()) throw Error("a swarm cannot be used after a fork: make a new one");
    return std::unique_lock(mutex);
  }

  // Requires the lock. Tasks may point to the state: closing waits for them before it is destroyed.
  void post_locked(std::function<void(Node&)> task) {
    require(!closed, "the swarm is closed");
    loop->post([this, task = std::move(task)] { task(*node); });
  }

  void post(std::function<void(Node&)> task) {
    const auto guard = lock();
    post_locked(std::move(task));
  }

  // For callbacks that may outlive the swarm. Does nothing if the swarm is closed or destroyed.
  static void post_if_open(const std::weak_ptr<State>& weak, std::function<void(Node&)> task) {
    const auto state = weak.lock();
    if (!state) return;
    const auto guard = state->lock();
    if (!state->closed) state->post_locked(std::move(task));
  }

  // Runs `start(node, op_id, finish)` on the event loop. Calling `finish` completes the result.
  template <class Result, class Start>
  Pending<Result> submit(Start start) {
    const Promise promise;
    const auto result = std::make_shared<Result>();
    const auto guard = lock();
    const std::uint64_t op_id = next_op_id++;
    const Finish<Result> finish = [=, this](Result value, const std::exception_ptr& error) {
      *result = std::move(value);
      unfinished.erase(op_id);
      promise.finish(error);
    };
    post_locked([=, this](Node& target) {
      unfinished.emplace(op_id, promise);
      start(target, op_id, finish);
    });
    return {promise.future(), result, [op_id, weak = weak_from_this()] {
              post_if_open(weak,
                           [op_id](Node& target) { target.cancel(op_id, "it was cancelled"); });
            }};
  }

  // Requires the lock, as does `idle_key`.
  KeyEntry& key(const std::string& name) {
    auto found = keys.find(name);
    if (found == keys.end()) found = keys.emplace(name, KeyEntry{{Streams(seed).mark()}}).first;
    return found->second;
  }

  KeyEntry& idle_key(const std::string& name) {
    if (key(name).busy) {
      throw std::invalid_argument(cat("a round with the key '", printable(name),
                                      "' is running: wait for it, or use another key"));
    }
    return key(name);
  }

  std::shared_ptr<EventLoop> loop;
  std::string id;
  std::string address;
  std::uint64_t seed = 0;
  const pid_t process = ::getpid();

  std::mutex mutex;
  std::optional<Future> closed;
  std::uint64_t next_op_id = 0;
  std::map<std::string, KeyEntry> keys;

  // Only the event loop's thread uses these two.
  std::unique_ptr<Node> node;
  std::map<std::uint64_t, Promise> unfinished;
};

Swarm::Swarm(const std::string& run_name, const SwarmOptions& options)
    : Swarm(open(run_name, options), options) {
  wait(joined_);
}

Swarm::Swarm(Uplink uplink, const SwarmOptions& options)
    : state_(std::make_shared<State>()), joined_{Promise().future()} {
  options.check();
  uplink.address = p2p::only_dials(options) ? "" : options.announce.value_or(uplink.address);
  state_->loop = uplink.loop;
  state_->id = p2p::to_hex(p2p::id_of_peer(uplink.seed));
  state_->address = uplink.address;
  state_->seed = uplink.seed;
  state_->loop->post(
      [state = state_.get(), options, shared_uplink = std::make_shared<Uplink>(std::move(uplink))] {
        state->node = std::make_unique<Node>(std::move(*shared_uplink), options);
      });
  joined_ =
      state_->submit<PeerKind>([](Node& node, auto, const auto& finish) { node.join(finish); });
}

Swarm::~Swarm() {
  if (!state_) return;
  try {
    close();
  } catch (const std::exception&) {
    // This is a forked child. The thread and the sockets belong to the parent, so leak them.
    [[maybe_unused]] const auto* leaked = new std::shared_ptr(std::move(state_));
  }
}

const std::string& Swarm::id() const { return state_->id; }
const std::string& Swarm::address() const { return state_->address; }

void Swarm::await(const Future& future) const {
  state_->loop->await(future);
  future.wait();
}

void Swarm::close() {
  State* const state = state_.get();
  if (const auto guard = state->lock(); !state->closed) {
    const Promise promise;
    state->post_locked([=](Node& node) {
      node.leave([=] {
        state->node.reset();
        const auto error = std::make_exception_ptr(Error("the swarm was closed"));
        for (const auto& [op_id, pending] : state->unfinished) pending.finish(error);
        promise.finish();
      });
    });
    state->closed = promise.future();
  }
  await(*state->closed);
}

RoundReport Swarm::average(const std::vector<Part>& tensors, const RoundOptions& options) {
  RoundReport report = wait(average_async(tensors, options));
  for (const auto& [position, index, part_size] : report.encoded) {
    const Part& tensor = tensors[position];
    tensor.codec.use(
        {tensor.x.dtype(), tensor.x.shape(), tensor.key, position, tensor.role, index, part_size});
  }
  return report;
}

Pending<RoundReport> Swarm::average_async(const std::vector<Part>& tensors,
                                          const RoundOptions& options) {
  options.check();
  const PeerKind kind = wait(joined_);
  require(kind == PeerKind::kFull || kind == PeerKind::kClient,
          "only a full peer or a client has tensors to average");
  const auto plan = std::make_shared<const p2p::RoundPlan>(tensors, options);
  RoundOptions loop_options = options;
  loop_options.reply_codec.reset();  // A policy may be used only on the caller's thread.

  State* const state = state_.get();
  auto guard = state->lock();
  State::KeyEntry& key = state->idle_key(options.key);
  key.busy = !state->closed;
  const p2p::KeyState key_state = key.key_state;
  guard.unlock();
  return state->submit<RoundReport>([=, &key](Node& node, auto op_id, const auto& finish) {
    node.average(op_id, plan, loop_options, key_state,
                 [=, &key](RoundReport report, const p2p::KeyState& new_state, const auto& error) {
                   {
                     const auto guard = state->lock();
                     key = {error ? key_state : new_state};
                   }
                   finish(std::move(report), error);
                 });
  });
}

StateDict Swarm::state_dict(const std::string& key) const {
  auto guard = state_->lock();
  const Streams::Mark mark = state_->key(key).key_state.codec_state;
  guard.unlock();
  return mark.state_dict();
}

void Swarm::load_state_dict(const StateDict& state, const std::string& key) {
  Streams streams;
  // The peer keeps its own seed, because many peers may start from one checkpoint.
  streams.load_state_dict({state_->seed, state.streams});
  const auto guard = state_->lock();
  state_->idle_key(key).key_state.codec_state = streams.mark();
}

void Swarm::offer_state(const std::string& key, SnapshotSource source) {
  offer_state(key, [source = std::move(source)](const std::string&, DeliverSnapshot deliver) {
    source(std::move(deliver));
  });
}

void Swarm::offer_state(const std::string& key, QueriedSource source) {
  p2p::check_name(key, "a key");
  const auto from_any_thread = [weak = std::weak_ptr(state_), source = std::move(source)](
                                   const std::string& query, const DeliverSnapshot& deliver) {
    source(query, [=](const std::optional<Snapshot>& snapshot, const std::string& why_not) {
      State::post_if_open(weak, [=](Node&) { deliver(snapshot, why_not); });
    });
  };
  state_->post([=](Node& node) { node.offer(key, from_any_thread); });
}

Pending<Download> Swarm::download_state(const DownloadOptions& options) {
  p2p::check_name(options.key, "a key");
  require(options.query.size() <= kMaxValue, "a query has at most 64 KiB");
  return state_->submit<Download>([options](Node& node, auto op_id, const auto& finish) {
    node.download(op_id, options, finish);
  });
}

void Swarm::report_progress(const std::string& key, const Progress& progress) {
  p2p::check_name(key, "a key");
  require(std::isfinite(progress.version.work + progress.samples + progress.samples_per_second),
          "progress must be finite");
  state_->post([=](Node& node) { node.report(key, progress); });
}

void Swarm::withdraw(const std::string& key) {
  state_->post([=](Node& node) { node.withdraw(key); });
}

Pending<std::vector<PeerInfo>> Swarm::peers(bool fresh) {
  return state_->submit<std::vector<PeerInfo>>([fresh](Node& node, auto, const auto& finish) {
    node.peers(fresh, [finish](std::vector<PeerInfo> peers) { finish(std::move(peers), nullptr); });
  });
}

Pending<SwarmStats> Swarm::stats() {
  return state_->submit<SwarmStats>(
      [](Node& node, auto, const auto& finish) { finish(node.stats(), nullptr); });
}

namespace {

// The prefix keeps users' keys apart from the swarm's own.
p2p::Id user_key(const std::string& key) { return p2p::id_of_key("record " + key); }

std::exception_ptr error_of(const p2p::Dht::Result& result) {
  if (!result.nearest.empty()) return nullptr;
  return std::make_exception_ptr(Error("no peer that keeps the directory can be reached"));
}

}  // namespace

Pending<bool> Swarm::put(const std::string& key, std::string value, Duration lifetime,
                         const std::string& subkey) {
  p2p::check_name(subkey, "a subkey");
  require(value.size() <= kMaxValue && lifetime > Duration() && lifetime <= kLongestLifetime,
          cat("a record has at most ", kMaxValue, " bytes, and lives for up to a day"));
  return state_->submit<bool>([=, value = std::move(value)](Node& node, auto, const auto& finish) {
    p2p::Dht& dht = node.dht();
    dht.look_up({user_key(key), dht.make_record(subkey, value, lifetime)},
                [finish](const auto& result) { finish(!result.refused, error_of(result)); });
  });
}

Pending<Listing> Swarm::get(const std::string& key) {
  return state_->submit<Listing>([key](Node& node, auto, const auto& finish) {
    node.dht().look_up({.key = user_key(key), .read = true}, [finish](const auto& result) {
      Listing listing{.hops = result.hops, .calls = result.calls};
      for (const p2p::Record& record : result.records) listing.values[record.subkey] = record.value;
      finish(std::move(listing), error_of(result));
    });
  });
}

}  // namespace thinwire
