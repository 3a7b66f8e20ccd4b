#include "thinwire/collective/group.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <stdexcept>

#include "collective/on_device.h"
#include "collective/plans.h"
#include "collective/scheduler.h"
#include "core/random.h"
#include "core/text.h"
#include "thinwire/core/error.h"
#include "thinwire/transport/engines.h"
#include "thinwire/transport/memory.h"
#include "transport/switchboard.h"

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
  for (const Duration limit : {timeout, heartbeat_timeout}) {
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

// The callers' side of a group. Only tasks on the loop touch the scheduler.
struct Group::State {
  // A group's place among all that share an engine.
  struct Family {
    std::shared_ptr<Switchboard> board;
    std::uint32_t number = 0;
    std::vector<int> members;  // Its ranks, as the engine numbers them.
    std::string settings;
  };

  State(Endpoint given, const GroupOptions& options, Family place)
      : endpoint(std::move(given)),
        options(options),
        family(std::move(place)),
        context{endpoint.rank,
                endpoint.size,
                std::make_shared<Layout>(endpoint.hosts),
                endpoint.chunk_bytes,
                family.settings,
                Streams(options.seed, endpoint.rank, endpoint.size)},
        loop(endpoint.loop),
        scheduler(make_scheduler()),
        gone(scheduler->gone()) {
    endpoint.loop.reset();
    loop->post([scheduler = scheduler] { scheduler->start(); });
  }

  std::shared_ptr<Scheduler> make_scheduler() {
    endpoint.transport = family.board->open(family.number, family.members, endpoint.rank);
    return std::make_shared<Scheduler>(endpoint, options);
  }

  // The group of these ranks of this one.
  std::unique_ptr<State> branch(const std::vector<int>& ranks, std::uint32_t number) {
    const auto held = lock();
    if (closed) throw std::invalid_argument("the group is closed");
    Endpoint part{.rank = static_cast<int>(std::ranges::find(ranks, endpoint.rank) - ranks.begin()),
                  .size = static_cast<int>(ranks.size()),
                  .loop = loop,
                  .engine = endpoint.engine,
                  .chunk_bytes = endpoint.chunk_bytes,
                  .on_failure = endpoint.on_failure};
    Family place{family.board, number};
    for (const int rank : ranks) {
      part.hosts.push_back(endpoint.hosts[rank]);
      place.members.push_back(family.members[rank]);
    }
    GroupOptions inherited = options;
    inherited.seed = random_word(random_word(options.seed, number), place.members[0]);
    return std::make_unique<State>(std::move(part), inherited, std::move(place));
  }

  // A forked child has the group's memory but not its thread.
  void check_process() const {
    if (::getpid() != process)
      throw Error("a group cannot be used in a process forked from its own");
  }

  std::unique_lock<std::mutex> lock() {
    check_process();
    return std::unique_lock(mutex);
  }

  PlanContext context_with(const std::optional<Streams>& streams) const {
    PlanContext own = context;
    own.streams = streams.value_or(context.streams);
    if (!own.streams.belongs_to(context.rank, context.size)) {
      throw std::invalid_argument("the streams were made for another rank or group size");
    }
    return own;
  }

  std::uint32_t first_unused() {
    const auto held = lock();
    return family.board ? family.board->first_unused() : 0;
  }

  // Planning is under the lock too, so that streams take their turns in the order of submission.
  template <class MakePlan>
  Future submit(MakePlan plan) {
    const auto held = lock();
    if (closed) throw std::invalid_argument("the group is closed");
    const Promise promise;
    const auto operation = std::make_shared<Plan>(plan());
    add_staging(**operation);
    loop->post([scheduler = scheduler, promise, operation] {
      scheduler->submit(std::move(*operation), promise);
    });
    return promise.future();
  }

  // With the lock held, and before `release`.
  template <class Task>
  void run_on_loop(Task task) {
    const Promise promise;
    loop->post([task, promise] {
      task();
      promise.finish();
    });
    loop->await(promise.future());
  }

  void await(const Future& future) {
    auto held = lock();
    const std::shared_ptr<EventLoop> running = loop;
    held.unlock();
    if (running) running->await(future);
  }

  void release() {
    await(gone);
    const auto held = lock();
    if (!loop) return;
    run_on_loop([this] {
      last_stats = scheduler->stats();
      scheduler.reset();
      family.board.reset();
    });
    loop.reset();
  }

  Endpoint endpoint;  // Without its loop and its transport.
  const GroupOptions options;
  Family family;
  PlanContext context;
  const pid_t process = ::getpid();
  std::mutex mutex;
  std::shared_ptr<EventLoop> loop;
  std::shared_ptr<Scheduler> scheduler;
  const Future gone;
  bool closed = false;
  GroupStats last_stats;
};

Group::Group(Endpoint endpoint, const GroupOptions& options) {
  options.check();
  std::string settings = apply(options, endpoint);
  State::Family family{std::make_shared<Switchboard>(std::move(endpoint.transport), endpoint.size),
                       0, count_to(endpoint.size), std::move(settings)};
  state_ = std::make_unique<State>(std::move(endpoint), options, std::move(family));
}

Group::Group(std::unique_ptr<State> state) : state_(std::move(state)) {}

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
    [[maybe_unused]] const State* leaked = state_.release();
  }
}

int Group::rank() const { return state_->context.rank; }
int Group::size() const { return state_->context.size; }
const Layout& Group::layout() const { return *state_->context.layout; }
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
  const auto finish = [&](const Future& future) {
    try {
      waiter ? waiter(future) : wait(future);
    } catch (...) {
      abort("it was stopped while splitting");  // The wishes are about to go.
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
  std::optional<Group> group;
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
  return Group(connect(options.engine, options.timeout), options);
}

std::vector<Group> local_groups(int size, const GroupOptions& options) {
  MemoryNetwork network(make_thread_loop(), size);
  std::vector<Group> groups;
  groups.reserve(size);
  for (int rank = 0; rank < size; ++rank) groups.emplace_back(network.endpoint(rank), options);
  return groups;
}

}  // namespace thinwire
