#include "collective/group_state.h"

#include <unistd.h>

#include "collective/on_device.h"
#include "core/random.h"
#include "core/require.h"
#include "core/text.h"

namespace thinwire {

Group::State::State(Endpoint new_endpoint, const GroupOptions& options, EngineMapping new_mapping)
    : endpoint(std::move(new_endpoint)),
      options(options),
      mapping(std::move(new_mapping)),
      context{endpoint.rank,
              endpoint.size,
              std::make_shared<Layout>(endpoint.hosts),
              endpoint.chunk_bytes,
              mapping.settings,
              Streams(options.seed, endpoint.rank, endpoint.size)},
      process(::getpid()),
      loop(endpoint.loop),
      scheduler(make_scheduler()),
      disconnected(scheduler->disconnected()) {
  endpoint.loop.reset();
  loop->post([scheduler = scheduler] { scheduler->start(); });
}

std::shared_ptr<Scheduler> Group::State::make_scheduler() {
  endpoint.transport =
      mapping.multiplexer->open(mapping.group_id, mapping.engine_ranks, endpoint.rank);
  return std::make_shared<Scheduler>(endpoint, options);
}

std::shared_ptr<Group::State> Group::State::make_subgroup(const std::vector<int>& ranks,
                                                          std::uint32_t group_id) {
  const auto guard = lock_open();
  Endpoint sub_endpoint{
      .rank = static_cast<int>(std::ranges::find(ranks, endpoint.rank) - ranks.begin()),
      .size = static_cast<int>(ranks.size()),
      .loop = loop,
      .engine = endpoint.engine,
      .chunk_bytes = endpoint.chunk_bytes,
      .on_failure = endpoint.on_failure};
  EngineMapping new_mapping{mapping.multiplexer, group_id};
  for (const int rank : ranks) {
    sub_endpoint.hosts.push_back(endpoint.hosts[rank]);
    new_mapping.engine_ranks.push_back(mapping.engine_ranks[rank]);
  }
  if (endpoint.warn) {  // A warning numbers the ranks as the new group does.
    sub_endpoint.warn = [warn = endpoint.warn, ranks](const std::string& message) {
      warn(cat("in the group of ", describe_ranks(ranks), ": ", message));
    };
  }
  GroupOptions inherited = options;
  inherited.seed = random_word(random_word(options.seed, group_id), new_mapping.engine_ranks[0]);
  return std::make_shared<State>(std::move(sub_endpoint), inherited, std::move(new_mapping));
}

std::uint32_t Group::State::first_unused() {
  const auto guard = lock();
  return mapping.multiplexer ? mapping.multiplexer->first_unused() : 0;
}

PlanContext Group::State::context_with(const std::optional<Streams>& streams) const {
  PlanContext own = context;
  own.streams = streams.value_or(context.streams);
  require(own.streams.belongs_to(context.rank, context.size),
          "the streams were made for another rank or group size");
  return own;
}

void Group::State::check_process() const {
  if (::getpid() != process) throw Error("a group cannot be used in a process forked from its own");
}

std::unique_lock<BlockingMutex> Group::State::lock() {
  check_process();
  return std::unique_lock(mutex);
}

std::unique_lock<BlockingMutex> Group::State::lock_open() {
  auto guard = lock();
  require(!closed, "the group is closed");
  return guard;
}

Future Group::State::start(Plan plan) {
  const std::string_view title = plan->description;
  plan->activity = trace::Activity(title.substr(0, title.find_first_of(" \n")), plan->key);
  DeviceWork::prepare_to_start(*plan);
  const Promise promise;
  loop->post([scheduler = scheduler, promise, plan = std::make_shared<Plan>(std::move(plan))] {
    scheduler->submit(std::move(*plan), promise);
  });
  return promise.future();
}

void Group::State::run_on_loop(const std::function<void()>& task) {
  if (!loop) return task();
  const Promise promise;
  loop->post([&task, promise] {
    try {
      task();
      promise.finish();
    } catch (const std::exception&) {
      promise.finish(std::current_exception());
    }
  });
  loop->await(promise.future());
  promise.future().wait();
}

void Group::State::await(const Future& future) {
  auto guard = lock();
  const std::shared_ptr<EventLoop> running = loop;
  guard.unlock();
  if (running) running->await(future);
}

void Group::State::release() {
  await(disconnected);
  const auto guard = lock();
  if (!loop) return;
  run_on_loop([this] {
    last_stats = scheduler->stats();
    scheduler.reset();
    mapping.multiplexer.reset();
  });
  loop.reset();
}

}  // namespace thinwire
