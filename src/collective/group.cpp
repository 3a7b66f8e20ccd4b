#include "thinwire/collective/group.h"

#include <unistd.h>

#include <mutex>
#include <stdexcept>

#include "collective/plans.h"
#include "collective/scheduler.h"
#include "core/text.h"
#include "thinwire/core/error.h"
#include "thinwire/transport/memory.h"
#include "thinwire/transport/tcp.h"

namespace thinwire {

void GroupOptions::check() const {
  using namespace std::chrono_literals;
  for (const Duration limit : {timeout, heartbeat_timeout}) {
    if (limit < 10ms || limit > kLongestTimeout) {
      throw std::invalid_argument(
          cat("a timeout must be from 0.01 s to ten years, not ", describe(limit)));
    }
  }
  if (chunk_bytes < 1 || chunk_bytes > Frame::kMaxSize / 16) {
    throw std::invalid_argument(cat("chunk_bytes must be from 1 to ", Frame::kMaxSize / 16));
  }
}

// The callers' side of a group. Only tasks on the loop touch the scheduler.
struct Group::State {
  State(Endpoint endpoint, const GroupOptions& options)
      : context{endpoint.rank, endpoint.size, options.chunk_bytes,
                Streams(options.seed, endpoint.rank, endpoint.size)},
        loop(endpoint.loop),
        scheduler(std::make_shared<Scheduler>(endpoint, options)),
        gone(scheduler->gone()) {
    loop->post([scheduler = scheduler] { scheduler->start(); });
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

  // Planning is under the lock too, so that streams take their turns in the order of submission.
  template <class Plan>
  Future submit(Plan plan) {
    const auto held = lock();
    if (closed) throw std::invalid_argument("the group is closed");
    const Promise promise;
    loop->post([scheduler = scheduler, promise,
                operation = std::make_shared<std::unique_ptr<Operation>>(plan())] {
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
    });
    loop.reset();
  }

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
  state_ = std::make_unique<State>(std::move(endpoint), options);
}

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
Streams& Group::streams() { return state_->context.streams; }

GroupStats Group::stats() const {
  const auto held = state_->lock();
  if (state_->loop)
    state_->run_on_loop([this] { state_->last_stats = state_->scheduler->stats(); });
  return state_->last_stats;
}

Future Group::all_reduce_async(std::vector<Part> parts, const ReduceOptions& options) {
  PlanContext context = state_->context;
  if (options.streams) context.streams = *options.streams;
  std::vector<Request> requests;
  requests.reserve(parts.size());
  for (Part& part : parts)
    requests.emplace_back(std::move(part), requests.size(), options.reply_codec);
  return state_->submit([&] { return plan_all_reduce(context, std::move(requests), options); });
}

Future Group::broadcast_async(Part part, int src) {
  Request request(std::move(part), 0);
  return state_->submit([&] { return plan_broadcast(state_->context, std::move(request), src); });
}

Future Group::all_gather_async(Part part) {
  Request request(std::move(part), 0);
  return state_->submit([&] { return plan_all_gather(state_->context, std::move(request)); });
}

Future Group::barrier_async() { return state_->submit(plan_barrier); }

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
  return Group(connect_tcp(Rendezvous::from_environment(), options.timeout), options);
}

std::vector<Group> local_groups(int size, const GroupOptions& options) {
  MemoryNetwork network(make_thread_loop(), size);
  std::vector<Group> groups;
  groups.reserve(size);
  for (int rank = 0; rank < size; ++rank) groups.emplace_back(network.endpoint(rank), options);
  return groups;
}

}  // namespace thinwire
