// The way from the caller's threads to the node on the event loop, and back.

#include "thinwire/swarm/swarm.h"

#include <unistd.h>

#include <mutex>
#include <stdexcept>

#include "core/require.h"
#include "swarm/node.h"
#include "swarm/options.h"

namespace thinwire {

using p2p::Node;

struct Swarm::State : std::enable_shared_from_this<State> {
  template <class Result>
  using Finish = std::function<void(Result, const std::exception_ptr&)>;

  struct Key {
    p2p::Memory memory;
    bool busy = false;
  };

  std::unique_lock<std::mutex> lock() {
    if (process != ::getpid()) throw Error("a swarm cannot be used after a fork: make a new one");
    return std::unique_lock(mutex);
  }

  // With the lock held. Tasks may point at the state, which outlasts them all by closing.
  void post_locked(std::function<void(Node&)> task) {
    require(!closed, "the swarm is closed");
    loop->post([this, task = std::move(task)] { task(*node); });
  }

  void post(std::function<void(Node&)> task) {
    const auto held = lock();
    post_locked(std::move(task));
  }

  // For those who cannot know whether it is still there.
  static void try_to_post(const std::weak_ptr<State>& weak, std::function<void(Node&)> task) {
    const auto state = weak.lock();
    if (!state) return;
    const auto held = state->lock();
    if (!state->closed) state->post_locked(std::move(task));
  }

  // `start(node, number, finish)` runs on the loop.
  template <class Result, class Start>
  Pending<Result> submit(Start start) {
    const Promise promise;
    const auto result = std::make_shared<Result>();
    const auto held = lock();
    const std::uint64_t number = count++;
    const Finish<Result> finish = [=, this](Result value, const std::exception_ptr& error) {
      *result = std::move(value);
      unfinished.erase(number);
      promise.finish(error);
    };
    post_locked([=, this](Node& on) {
      unfinished.emplace(number, promise);
      start(on, number, finish);
    });
    return {promise.future(), result, [number, weak = weak_from_this()] {
              try_to_post(weak, [number](Node& on) { on.cancel(number, "it was cancelled"); });
            }};
  }

  // With the lock held.
  Key& key(const std::string& name) {
    auto found = keys.find(name);
    if (found == keys.end()) found = keys.emplace(name, Key{{Streams(seed).mark()}}).first;
    return found->second;
  }

  Key& idle_key(const std::string& name) {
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
  std::uint64_t count = 0;
  std::map<std::string, Key> keys;

  // Only for the loop.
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
      [state = state_.get(), options, given = std::make_shared<Uplink>(std::move(uplink))] {
        state->node = std::make_unique<Node>(std::move(*given), options);
      });
  joined_ =
      state_->submit<PeerKind>([](Node& node, auto, const auto& finish) { node.join(finish); });
}

Swarm::~Swarm() {
  if (!state_) return;
  try {
    close();
  } catch (const std::exception&) {
    // In a forked child: the thread and the sockets are the parent's, and must be left alone.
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
  if (const auto held = state->lock(); !state->closed) {
    const Promise promise;
    state->post_locked([=](Node& node) {
      node.leave([=] {
        state->node.reset();
        const auto error = std::make_exception_ptr(Error("the swarm was closed"));
        for (const auto& [number, other] : state->unfinished) other.finish(error);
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
  const auto plan = std::make_shared<const p2p::Plan>(tensors, options);
  RoundOptions settled = options;
  settled.reply_codec.reset();  // A policy belongs to the caller's thread.

  State* const state = state_.get();
  auto held = state->lock();
  State::Key& key = state->idle_key(options.key);
  key.busy = !state->closed;
  const p2p::Memory memory = key.memory;
  held.unlock();
  return state->submit<RoundReport>([=, &key](Node& node, auto number, const auto& finish) {
    node.average(number, plan, settled, memory,
                 [=, &key](RoundReport report, const p2p::Memory& after, const auto& error) {
                   {
                     const auto locked = state->lock();
                     key = {error ? memory : after};
                   }
                   finish(std::move(report), error);
                 });
  });
}

StateDict Swarm::state_dict(const std::string& key) const {
  auto held = state_->lock();
  const Streams::Mark mark = state_->key(key).memory.codec_state;
  held.unlock();
  return mark.state_dict();
}

void Swarm::load_state_dict(const StateDict& state, const std::string& key) {
  Streams streams;
  // With its own seed, as many peers may start from one checkpoint.
  streams.load_state_dict({state_->seed, state.streams});
  const auto held = state_->lock();
  state_->idle_key(key).memory.codec_state = streams.mark();
}

void Swarm::offer_state(const std::string& key, SnapshotSource source) {
  p2p::check_name(key, "a key");
  const auto from_any_thread = [weak = std::weak_ptr(state_),
                                source = std::move(source)](const DeliverSnapshot& deliver) {
    source([=](const std::optional<Snapshot>& snapshot, const std::string& why_not) {
      State::try_to_post(weak, [=](Node&) { deliver(snapshot, why_not); });
    });
  };
  state_->post([=](Node& node) { node.offer(key, from_any_thread); });
}

Pending<Download> Swarm::download_state(const DownloadOptions& options) {
  return state_->submit<Download>([options](Node& node, auto number, const auto& finish) {
    node.download(number, options, finish);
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

// Apart from the keys that the swarm uses itself.
p2p::Id users_key(const std::string& key) { return p2p::id_of_key("record " + key); }

std::exception_ptr error_of(const p2p::Directory::Result& result) {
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
    p2p::Directory& directory = node.directory();
    directory.look_up({users_key(key), directory.make_record(subkey, value, lifetime)},
                      [finish](const auto& result) { finish(!result.refused, error_of(result)); });
  });
}

Pending<Listing> Swarm::get(const std::string& key) {
  return state_->submit<Listing>([key](Node& node, auto, const auto& finish) {
    node.directory().look_up({.key = users_key(key), .read = true}, [finish](const auto& result) {
      Listing listing{.hops = result.hops, .calls = result.calls};
      for (const p2p::Record& record : result.records) listing.values[record.subkey] = record.value;
      finish(std::move(listing), error_of(result));
    });
  });
}

}  // namespace thinwire
