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

std::vector<int> count_to(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<Request> requests_for(std::vector<Part> parts, const ReduceOptions& options = {}) {
  std::vector<Request> requests;
  requests.reserve(parts.size());
  for (Part& part : parts) requests.emplace_back(std::move(part), requests.size(), options);
  return requests;
}

// What the options change about an endpoint. Returns that as a clause, for ranks to compare.
std::string apply(const GroupOptions& options, Endpoint& endpoint) {
  std::string settings;
  if (endpoint.hosts.empty()) endpoint.hosts = count_to(endpoint.size);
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
  std::string settings = apply(options, endpoint);
  State::Family family{std::make_shared<Multiplexer>(std::move(endpoint.transport), endpoint.size),
                       0, count_to(endpoint.size), std::move(settings)};
  state_ = std::make_shared<State>(std::move(endpoint), options, std::move(family));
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
    // In a forked child: the thread and the sockets are the parent's, and must be left alone.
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
  const auto held = state_->lock();
  if (state_->loop)
    state_->run_on_loop([this] { state_->last_stats = state_->scheduler->stats(); });
  return state_->last_stats;
}

Future Group::all_reduce_async(std::vector<Part> parts, const ReduceOptions& options) {
  auto requests = requests_for(std::move(parts), options);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit([&] { return plan_all_reduce(context, std::move(requests), options); });
}

Future Group::reduce_scatter_async(std::vector<Part> parts, const ReduceOptions& options) {
  auto requests = requests_for(std::move(parts), options);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit([&] { return plan_reduce_scatter(context, std::move(requests), options); });
}

Future Group::broadcast_async(Part part, int src) {
  Request request(std::move(part), 0);
  return state_->submit([&] { return plan_broadcast(state_->context, std::move(request), src); });
}

Future Group::all_gather_async(std::vector<Part> parts, const Sizes& sizes,
                               const std::optional<Streams>& streams) {
  auto requests = requests_for(std::move(parts));
  const PlanContext context = state_->context_with(streams);
  return state_->submit([&] { return plan_all_gather(context, std::move(requests), sizes); });
}

Future Group::all_to_all_async(Part part, const Sizes& sizes) {
  Request request(std::move(part), 0);
  return state_->submit(
      [&] { return plan_all_to_all(state_->context, std::move(request), sizes); });
}

Future Group::barrier_async() {
  return state_->submit([&] { return plan_barrier(state_->context); });
}

Future Group::send_async(Part part, int dst, const SendOptions& options) {
  Request request(std::move(part), 0);
  const PlanContext context = state_->context_with(options.streams);
  return state_->submit(
      [&] { return plan_send(context, std::move(request), dst, options.loss_scale); });
}

Future Group::recv_async(TensorView out, int src, std::string key) {
  Request request({.x = std::move(out), .key = std::move(key)}, 0);
  return state_->submit([&] { return plan_recv(state_->context, std::move(request), src); });
}

std::optional<Group> Group::split(std::optional<std::int64_t> color, std::int64_t key,
                                  const std::function<void(const Future&)>& waiter) {
  struct Wish {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::int64_t first_unused;
  };
  Wish own{color.has_value(), color.value_or(0), key, state_->first_unused()};
  std::vector<Wish> wishes(size());
  std::optional<Group> group;
  const auto finish = [&](const Future& future) {
    try {
      waiter ? waiter(future) : wait(future);
    } catch (...) {
      abort("it was stopped while splitting");  // The wishes are about to go.
      if (group)
        group->abort("it was stopped while splitting");  // Or it waits for ranks that lack it.
      throw;
    }
  };
  const Part part{.x = {&own, DType::kInt64, {4}},
                  .key = "split",
                  .out = TensorView(wishes.data(), DType::kInt64, {size(), 4})};
  PlanContext context = state_->context;
  context.streams = Streams();
  finish(state_->submit([&] { return plan_all_gather(context, {Request(part, 0)}, {}); }));

  std::vector<int> ranks = count_to(size());
  std::erase_if(ranks,
                [&](int rank) { return !wishes[rank].joins || wishes[rank].color != color; });
  std::stable_sort(ranks.begin(), ranks.end(),
                   [&](int a, int b) { return wishes[a].key < wishes[b].key; });
  std::int64_t number = 0;
  for (const Wish& wish : wishes) number = std::max(number, wish.first_unused);
  if (color) group = Group(state_->branch(ranks, number));
  finish(barrier_async());  // Nobody may send to it before all have it.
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
  const auto held = state_->lock();
  state_->closed = true;
  if (state_->loop)
    state_->loop->post([scheduler = state_->scheduler, drain] { scheduler->close(drain); });
  return state_->gone;
}

void Group::retire() {
  const auto held = state_->lock();
  if (state_->loop) state_->loop->post([scheduler = state_->scheduler] { scheduler->retire(); });
}

void Group::close() {
  close_async();
  state_->release();
}

void Group::abort(const std::string& why) {
  const auto held = state_->lock();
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
