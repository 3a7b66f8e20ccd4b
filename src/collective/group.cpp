#include "thinwire/collective/group.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "collective/group_state.h"
#include "core/text.h"
#include "thinwire/transport/engines.h"
#include "thinwire/transport/memory.h"

namespace thinwire {
namespace {

std::vector<int> indices(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<ResolvedPart> resolve_parts(std::vector<Part> parts,
                                        const ReduceOptions& options = {}) {
  std::vector<ResolvedPart> resolved;
  resolved.reserve(parts.size());
  for (Part& part : parts) resolved.emplace_back(std::move(part), resolved.size(), options);
  return resolved;
}

// Applies the options to an endpoint. Returns the changes as a clause for descriptions, which ranks
// compare.
std::string apply_options(const GroupOptions& options, Endpoint& endpoint) {
  std::string settings;
  if (endpoint.hosts.empty()) endpoint.hosts = indices(endpoint.size);
  if (options.chunk_bytes) {
    endpoint.chunk_bytes = *options.chunk_bytes;
    settings += cat(" in chunks of ", endpoint.chunk_bytes, " bytes");
  }
  if (options.ranks_per_host) {
    for (int rank = 0; rank < endpoint.size; ++rank)
      endpoint.hosts[rank] = rank / *options.ranks_per_host;
    settings += cat(" with ", *options.ranks_per_host, " ranks per host");
  }
  return settings;
}

}  // namespace

void GroupOptions::check() const {
  using namespace std::chrono_literals;
  for (const Duration limit : {timeout, heartbeat_timeout.value_or(timeout)}) {
    if (limit < 10ms || limit > kLongestTimeout) {
      throw std::invalid_argument(
          cat("a timeout must be from 0.01 s to ten years, not ", describe(limit)));
    }
  }
  if (ranks_per_host && *ranks_per_host < 1)
    throw std::invalid_argument("ranks_per_host must be at least 1");
  if (chunk_bytes && (*chunk_bytes < 1 || *chunk_bytes > Frame::kMaxSize / 16)) {
    throw std::invalid_argument(cat("chunk_bytes must be from 1 to ", Frame::kMaxSize / 16));
  }
}

Group::Group(Endpoint endpoint, const GroupOptions& options) {
  options.check();
  trace::start_from_environment(endpoint.rank);
  std::string settings = apply_options(options, endpoint);
  State::EngineMapping mapping{
      std::make_shared<Multiplexer>(std::move(endpoint.transport), endpoint.size), 0,
      indices(endpoint.size), std::move(settings)};
  state_ = std::make_shared<State>(std::move(endpoint), options, std::move(mapping));
}

Group::Group(std::shared_ptr<State> state) : state_(std::move(state)) {}

Group::Group(Group&&) noexcept = default;

Group& Group::operator=(Group&& other) noexcept {
  const Group previous(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

Group::~Group() {
  if (!state_) return;
  try {
    close_async(/*drain=*/false);
    state_->release();
  } catch (const std::exception&) {
    // In a forked child, the thread and the sockets belong to the parent, and must be left alone.
    [[maybe_unused]] const auto* leaked = new std::shared_ptr(std::move(state_));
  }
}

int Group::rank() const { return state_->context.rank; }
int Group::size() const { return state_->context.size; }
const Layout& Group::layout() const { return *state_->context.layout; }
const GroupOptions& Group::options() const { return state_->options; }
const std::string& Group::engine() const { return state_->endpoint.engine; }
Streams& Group::streams() { return state_->context.streams; }

GroupStats Group::stats() const {
  const auto guard = state_->lock();
  if (state_->loop)
    state_->run_on_loop([this] { state_->last_stats = state_->scheduler->stats(); });
  return state_->last_stats;
}

Future Group::all_reduce_async(std::vector<Part> parts, const ReduceOptions& options) {
  auto resolved = resolve_parts(std::move(parts), options);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit([&] { return plan_all_reduce(context, std::move(resolved), options); });
}

Future Group::reduce_scatter_async(std::vector<Part> parts, const ReduceOptions& options) {
  auto resolved = resolve_parts(std::move(parts), options);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit([&] { return plan_reduce_scatter(context, std::move(resolved), options); });
}

Future Group::broadcast_async(Part part, int src) {
  ResolvedPart resolved(std::move(part), 0);
  return state_->submit([&] { return plan_broadcast(state_->context, std::move(resolved), src); });
}

Future Group::all_gather_async(std::vector<Part> parts, const Sizes& sizes,
                               const std::optional<Streams>& streams) {
  auto resolved = resolve_parts(std::move(parts));
  const PlanContext context = state_->context_with(streams);
  return state_->submit([&] { return plan_all_gather(context, std::move(resolved), sizes); });
}

Future Group::all_to_all_async(Part part, const Sizes& sizes) {
  ResolvedPart resolved(std::move(part), 0);
  return state_->submit(
      [&] { return plan_all_to_all(state_->context, std::move(resolved), sizes); });
}

Future Group::barrier_async() {
  return state_->submit([&] { return plan_barrier(state_->context); });
}

Future Group::send_async(Part part, int dst, const SendOptions& options) {
  ResolvedPart resolved(std::move(part), 0);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit(
      [&] { return plan_send(context, std::move(resolved), dst, options.loss_scale); });
}

Future Group::recv_async(TensorView out, int src, std::string key) {
  ResolvedPart resolved({.x = std::move(out), .key = std::move(key)}, 0);
  return state_->submit([&] { return plan_recv(state_->context, std::move(resolved), src); });
}

std::optional<Group> Group::split(std::optional<std::int64_t> color, std::int64_t key,
                                  const std::function<void(const Future&)>& waiter) {
  // What each rank contributes to the all-gather.
  struct SplitRequest {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::int64_t first_unused;
  };
  SplitRequest own{color.has_value(), color.value_or(0), key, state_->first_unused()};
  std::vector<SplitRequest> requests(size());
  std::optional<Group> group;
  const auto wait_or_abort = [&](const Future& future) {
    try {
      waiter ? waiter(future) : wait(future);
    } catch (...) {
      abort("it was stopped while splitting");  // The gather's buffers are about to be freed.
      // Otherwise the new group would wait for ranks that never created it.
      if (group) group->abort("it was stopped while splitting");
      throw;
    }
  };
  const Part part{.x = {&own, DType::kInt64, {4}},
                  .key = "split",
                  .out = TensorView(requests.data(), DType::kInt64, {size(), 4})};
  PlanContext context = state_->context;
  context.streams = Streams();
  wait_or_abort(
      state_->submit([&] { return plan_all_gather(context, {ResolvedPart(part, 0)}, {}); }));

  std::vector<int> ranks = indices(size());
  std::erase_if(ranks,
                [&](int rank) { return !requests[rank].joins || requests[rank].color != color; });
  std::stable_sort(ranks.begin(), ranks.end(),
                   [&](int a, int b) { return requests[a].key < requests[b].key; });
  std::int64_t group_id = 0;
  for (const SplitRequest& request : requests) group_id = std::max(group_id, request.first_unused);
  if (color) group = Group(state_->make_subgroup(ranks, group_id));
  // No rank may send on the new group before all ranks have created it.
  wait_or_abort(barrier_async());
  return group;
}

void Group::wait(const Future& future) const {
  state_->await(future);
  future.wait();
}

bool Group::wait_for(const Future& future, Duration limit) const {
  state_->check_process();
  return future.wait_for(limit);
}

Future Group::close_async(bool drain) {
  const auto guard = state_->lock();
  state_->closed = true;
  if (state_->loop)
    state_->loop->post([scheduler = state_->scheduler, drain] { scheduler->close(drain); });
  return state_->disconnected;
}

void Group::retire() {
  const auto guard = state_->lock();
  if (state_->loop) state_->loop->post([scheduler = state_->scheduler] { scheduler->retire(); });
}

void Group::close() {
  close_async();
  state_->release();
}

void Group::abort(const std::string& why) {
  const auto guard = state_->lock();
  if (!state_->loop) return;
  state_->run_on_loop([&] { state_->scheduler->abort(why); });
}

Group init(const GroupOptions& options) {
  options.check();
  return Group(connect(options.engine, options.timeout, {}, options.secret), options);
}

std::vector<Group> local_groups(int size, const GroupOptions& options) {
  MemoryNetwork network(make_thread_loop(), size);
  std::vector<Group> groups;
  groups.reserve(size);
  for (int rank = 0; rank < size; ++rank) groups.emplace_back(network.endpoint(rank), options);
  return groups;
}

}  // namespace thinwire
