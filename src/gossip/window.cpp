#include "thinwire/gossip/window.h"

#include <algorithm>

#include "collective/planner.h"
#include "core/random.h"
#include "core/require.h"
#include "core/text.h"
#include "gossip/checks.h"
#include "gossip/gossip_op.h"
#include "gossip/window_state.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire {
namespace {

using gossip::WindowMemory;
using gossip::WindowProtocol;

constexpr std::size_t kMaxNameLength = 1024;

std::exception_ptr freed_error(const std::string& name) {
  return std::make_exception_ptr(
      std::invalid_argument(cat("the window '", printable(name), "' has been freed")));
}

}  // namespace

Window::State::State(std::shared_ptr<Group::State> owner,
                     std::shared_ptr<const topology::Round> round, const std::string& name,
                     TensorView tensor, const WindowOptions& options)
    : group(std::move(owner)),
      topology_round(std::move(round)),
      x(std::move(tensor)),
      push_sum(options.push_sum) {
  require(!name.empty() && name.size() <= kMaxNameLength, "a window's name has 1 to 1024 bytes");
  gossip::check_floating(x);
  x.check_writable();
  const PlanContext& context = group->context;
  WindowProtocol::Settings settings{name,
                                    group->next_address,
                                    context.rank,
                                    gossip::ranks_in(topology_round->src),
                                    gossip::ranks_in(*topology_round->dst),
                                    group->options.timeout};
  const std::uint64_t seed =
      random_word(random_word(group->options.seed, hash(name)), context.rank);
  WindowMemory memory(x, settings.sources, options, seed);
  protocol = std::make_shared<WindowProtocol>(std::move(settings), std::move(memory));

  Plan agreement = plan_barrier(
      context, cat("window '", printable(name, kMaxNameLength), "', number ", ++group->next_address,
                   ", of ", describe(x.dtype(), x.shape()), push_sum ? " for push-sum" : ""));
  agreement->key = name;
  agreement->on_end = [protocol = protocol] { protocol->resume(); };
  group->loop->post([protocol = protocol, scheduler = group->scheduler] {
    protocol->open(scheduler->service());
  });
  ready = group->start(std::move(agreement));
}

Future Window::State::submit(std::string_view name, const std::optional<TensorView>& other_tensor,
                             std::function<void(WindowProtocol&)> run) {
  const auto guard = group->lock_open();
  if (!name_token) std::rethrow_exception(freed_error(protocol->settings().name));
  const auto job = std::make_shared<WindowProtocol::Job>(
      WindowProtocol::Job{std::move(run), {}, {name, protocol->settings().name}});
  if (!x.place().on_host()) {
    job->inputs.push_back(gpu::runtime().record(x.place()));
    if (other_tensor) job->inputs.push_back(gpu::runtime().record(other_tensor->place()));
  }
  Future future = job->promise.future();
  group->loop->post([protocol = protocol, job] { protocol->enqueue(std::move(*job)); });
  return future;
}

void Window::State::check_matches_window(const TensorView& t) const {
  if (t.dtype() != x.dtype() || t.shape() != x.shape()) {
    throw std::invalid_argument(cat("the window is ", describe(x.dtype(), x.shape()),
                                    ", and this tensor is ", describe(t.dtype(), t.shape())));
  }
  require(t.place().device == x.place().device, "the tensor must be on the window's device");
  require(t.aliases(x) || !t.overlaps(x),
          "the tensor must be the window's own, or lie wholly apart from it in memory");
}

std::vector<WindowProtocol::Delivery> Window::State::plan_deliveries(const TransferOptions& options,
                                                                     bool outgoing) const {
  const WindowProtocol::Settings& settings = protocol->settings();
  const std::vector<int>& neighbours = outgoing ? settings.destinations : settings.sources;
  const char* const relation = outgoing ? "destinations" : "sources";
  const Weights peers = options.peers.value_or(gossip::ones(neighbours));
  gossip::check_among(peers, neighbours, relation);
  gossip::check_weight(options.self_weight);
  gossip::check_rate(options.rate);
  for (const auto& [peer, codec] : options.peer_codecs)
    gossip::check_among({{peer, 1}}, neighbours, relation);

  const auto choose = [&](const Policy& policy) {
    const Codec codec = policy.use({x.dtype(), x.shape(), settings.name}).for_dtype(x.dtype());
    // Only the format counts: a window compensates for errors in its own way, and keeps no low-rank
    // factors.
    return gossip::fit_codec(codec.format_name(), x);
  };
  const Codec default_codec = choose(options.codec);
  std::vector<WindowProtocol::Delivery> deliveries;
  for (const auto& [peer, weight] : peers) {
    const auto peer_codec = options.peer_codecs.find(peer);
    const Codec codec =
        peer_codec != options.peer_codecs.end() ? choose(peer_codec->second) : default_codec;
    deliveries.push_back(
        {peer, weight, codec, options.rate.value_or(consensus_rate(codec, x.shape()))});
  }
  return deliveries;
}

Future Window::State::send(TensorView t, const TransferOptions& options, bool accumulates) {
  check_matches_window(t);
  auto deliveries = plan_deliveries(options, /*outgoing=*/true);
  if (options.self_weight != 1 || (accumulates && push_sum)) t.check_writable();
  return submit(
      accumulates ? "accumulate" : "put", t,
      [t, deliveries = std::move(deliveries), accumulates, self_weight = options.self_weight,
       locked = options.require_mutex](WindowProtocol& window) {
        window.send(t, self_weight, deliveries, accumulates, locked);
      });
}

std::vector<WindowProtocol::LockId> Window::State::lock_ids(const LockOptions& options) const {
  const WindowProtocol::Settings& settings = protocol->settings();
  const int rank = settings.rank;
  const auto ranks =
      options.ranks.value_or(options.for_self ? settings.sources : settings.destinations);
  gossip::check_peers(ranks, rank, group->context.size);
  std::vector<WindowProtocol::LockId> ids;
  ids.reserve(ranks.size());
  for (const int other : ranks)
    ids.push_back(options.for_self ? std::pair(rank, other) : std::pair(other, rank));
  std::sort(ids.begin(), ids.end());
  return ids;
}

Window::Window(std::unique_ptr<State> state) : state_(std::move(state)) {}

Window::Window(Window&&) noexcept = default;

Window& Window::operator=(Window&& other) noexcept {
  const Window previous(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

Window::~Window() {
  if (!state_) return;
  try {
    const auto guard = state_->group->lock();
    WindowProtocol& protocol = *state_->protocol;
    state_->group->run_on_loop([&] { protocol.close(freed_error(protocol.settings().name)); });
  } catch (const std::exception&) {
    // In a forked child, the state belongs to the parent, and must be left alone.
    [[maybe_unused]] const State* leaked = state_.release();
  }
}

Future Window::ready() const { return *state_->ready; }

Future Window::put_async(TensorView t, const TransferOptions& options) {
  return state_->send(std::move(t), options, /*accumulates=*/false);
}

Future Window::accumulate_async(TensorView t, const TransferOptions& options) {
  return state_->send(std::move(t), options, /*accumulates=*/true);
}

Future Window::get_async(const TransferOptions& options) {
  return state_->submit(
      "get", {},
      [deliveries = state_->plan_deliveries(options, /*outgoing=*/false),
       locked = options.require_mutex](auto& window) { window.fetch(deliveries, locked); });
}

Future Window::update_async(const UpdateOptions& options) {
  UpdateOptions resolved = options;
  if (!resolved.round) {
    const auto guard = state_->group->lock();
    resolved.round = *state_->topology_round;
  }
  gossip::check_weight(resolved.round->self_weight);
  gossip::check_among(resolved.round->src, state_->protocol->settings().sources, "sources");
  if (resolved.out) {
    state_->check_matches_window(*resolved.out);
    resolved.out->check_writable();
  }
  return state_->submit(resolved.needs_sources ? "update" : "collect", resolved.out,
                        [resolved, by_topology = !options.round](WindowProtocol& window) {
                          window.update(resolved, by_topology);
                        });
}

Future Window::collect_async(bool require_mutex, std::optional<TensorView> x) {
  return update_async(
      {.round = topology::Round{1, gossip::ones(state_->protocol->settings().sources)},
       .reset = true,
       .out = std::move(x),
       .require_mutex = require_mutex,
       .needs_sources = false});
}

Future Window::lock_async(const LockOptions& options) {
  const Duration timeout = options.timeout.value_or(state_->protocol->settings().timeout);
  require(timeout >= Duration() && timeout <= GroupOptions::kLongestTimeout,
          "a timeout must be from 0 to ten years");
  return state_->submit("lock", {}, [ids = state_->lock_ids(options), timeout](auto& window) {
    window.lock(ids, timeout);
  });
}

Future Window::unlock_async(const LockOptions& options) {
  return state_->submit("unlock", {},
                        [ids = state_->lock_ids(options)](auto& window) { window.unlock(ids); });
}

Future Window::free_async() {
  const auto& protocol = state_->protocol;
  const std::string& name = protocol->settings().name;
  return state_->group->submit([&] {
    if (!std::exchange(state_->name_token, nullptr)) std::rethrow_exception(freed_error(name));
    Plan plan = plan_barrier(state_->group->context,
                             cat("free of window '", printable(name, kMaxNameLength), "'"));
    plan->key = name;
    plan->may_begin = [protocol] { return protocol->idle(); };
    plan->on_end = [protocol] { protocol->close(freed_error(protocol->settings().name)); };
    return plan;
  });
}

double Window::p() const {
  require(state_->push_sum, "only a window made with push_sum has a p");
  return state_->read_on_loop(&WindowMemory::p);
}

std::map<int, std::uint64_t> Window::versions() const {
  return state_->read_on_loop(&WindowMemory::versions);
}

StateDict Window::state_dict() const { return state_->read_on_loop(&WindowMemory::state_dict); }

void Window::load_state_dict(const StateDict& state) {
  const auto guard = state_->group->lock();
  state_->group->run_on_loop([&] {
    require(state_->protocol->idle(), "wait for running operations before replacing their state");
    state_->protocol->memory().load_state_dict(state);
  });
}

void Window::wait(const Future& future) const {
  state_->group->await(future);
  future.wait();
}

}  // namespace thinwire
