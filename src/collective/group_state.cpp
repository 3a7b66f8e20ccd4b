#include "collective/group_state.h"

#include <unistd.h>

#include "collective/on_device.h"
#include "core/random.h"
#include "core/require.h"
#include "core/text.h"

namespace thinwire {

Group::State::State(Endpoint given, const GroupOptions& options, Family place)
    : endpoint(std::move(given)),
      options(options),
      family(std::move(place)),
      context{endpoint.rank,
              endpoint.size,
              std::make_shared<Layout>(endpoint.hosts),
              endpoint.chunk_bytes,
              family.settings,
              Streams(options.seed, endpoint.rank, endpoint.size)},
      process(::getpid()),
      loop(endpoint.loop),
      scheduler(make_scheduler()),
      gone(scheduler->gone()) {
  endpoint.loop.reset();
  loop->post([scheduler = scheduler] { scheduler->start(); });
}

std::shared_ptr<Scheduler> Group::State::make_scheduler() {
  endpoint.transport = family.multiplexer->open(family.number, family.members, endpoint.rank);
  return std::make_shared<Scheduler>(endpoint, options);
}

std::shared_ptr<Group::State> Group::State::branch(const std::vector<int>& ranks,
                                                   std::uint32_t number) {
  const auto held = lock_open();
  Endpoint part{.rank = static_cast<int>(std::ranges::find(ranks, endpoint.rank) - ranks.begin()),
                .size = static_cast<int>(ranks.size()),
                .loop = loop,
                .engine = endpoint.engine,
                .chunk_bytes = endpoint.chunk_bytes,
                .on_failure = endpoint.on_failure};
  Family place{family.multiplexer, number};
  for (const int rank : ranks) {
    part.hosts.push_back(endpoint.hosts[rank]);
    place.members.push_back(family.members[rank]);
  }
  if (endpoint.warn) {  // A message numbers the ranks as the new group does.
    part.warn = [warn = endpoint.warn, ranks](const std::string& message) {
      warn(cat("in the group of ", describe_ranks(ranks), ": ", message));
    };
  }
  GroupOptions inherited = options;
  inherited.seed = random_word(random_word(options.seed, number), place.members[0]);
  return std::make_shared<State>(std::move(part), inherited, std::move(place));
}

std::uint32_t Group::State::first_unused() {
  const auto held = lock();
  return family.multiplexer ? family.multiplexer->first_unused() : 0;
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

std::unique_lock<std::mutex> Group::State::lock() {
  check_process();
  return std::unique_lock(mutex);
}

std::unique_lock<std::mutex> Group::State::lock_open() {
  auto held = lock();
  require(!closed, "the group is closed");
  return held;
}

Future Group::State::start(Plan plan) {
  const std::string_view title = plan->description;
  plan->activity = trace::Activity(title.substr(0, title.find_first_of(" \n")), plan->key);
  add_staging(*plan);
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
  auto held = lock();
  const std::shared_ptr<EventLoop> running = loop;
  held.unlock();
  if (running) running->await(future);
}

void Group::State::release() {
  await(gone);
  const auto held = lock();
  if (!loop) return;
  run_on_loop([this] {
    last_stats = scheduler->stats();
    scheduler.reset();
    family.multiplexer.reset();
  });
  loop.reset();
}

}  // namespace thinwire
