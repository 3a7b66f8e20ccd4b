#include "collective/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

#include "collective/on_device.h"
#include "core/bytes.h"
#include "core/shared_error.h"

namespace thinwire {
namespace {

using namespace std::chrono_literals;

// Enough to keep a link full, and few enough that a pass stays cheap.
constexpr std::size_t kMaxOverlapping = 32;
// The turns of a stage that a device may be working on: a few batches, if chunks are small.
std::size_t max_pending(std::size_t chunk_bytes) {
  return std::clamp<std::size_t>((std::size_t{3} << 20) / chunk_bytes, 4, 48);
}
// How often a device is asked, while there is nothing else to do. It cannot wake the loop without
// holding up its stream.
constexpr Duration kDevicePoll = 50us;
// An aborting rank is in a hurry, and its peers will name it whether or not they hear why.
constexpr Duration kLingerAfterAbort = 500ms;
// Progress is sampled this often per timeout.
constexpr int kChecksPerTimeout = 16;

// The second stage of every collective reads the peers' descriptions.
bool agreed(const Operation& operation) {
  return !operation.track.collective() || operation.stages[1].finished();
}

bool is_agreement(const Stage& stage) {
  return stage.legs[0].in == kDescriptions || stage.legs[0].out == kDescriptions;
}

// The operation, and one of its tensors: number `line`, counting from 1.
std::string summarize(std::string_view description, std::size_t line = 1) {
  const auto lines = split(description, '\n');
  const std::size_t tensors = lines.size() - 1;
  std::string text = printable(lines[0]);
  if (tensors > 1) text += cat(" of ", tensors, " tensors");
  if (line > tensors) return text;
  return cat(text, tensors == 1 ? " of " : cat(", with number ", line, " "),
             printable(lines[line]));
}

bool follows(const Operation& later, const Operation& earlier) {
  return std::ranges::any_of(later.members, [&](const Member& a) {
    return std::ranges::any_of(earlier.members,
                               [&](const Member& b) { return a.call.follows(b.call); });
  });
}

bool depends_on(const Operation& later, const Operation& earlier) {
  for (const Member& a : later.members) {
    for (const Member& b : earlier.members) {
      const TensorView& out = a.given_out();
      if (a.call.follows(b.call) || (a.writes && out.overlaps(b.given_x())) ||
          (b.writes && (a.given_x().overlaps(b.given_out()) || out.overlaps(b.given_out())))) {
        return true;
      }
    }
  }
  return false;
}

// Queues that an older operation has not finished with.
class Claims {
 public:
  explicit Claims(int size) : claimed_(size) {}

  /// Claims the stage's queues, and says whether they were all free.
  bool claim(const Stage& stage) {
    bool free = true;
    for_each_queue(stage,
                   [&](unsigned& claimed, unsigned queue) { free &= (claimed & queue) == 0; });
    for_each_queue(stage, [](unsigned& claimed, unsigned queue) { claimed |= queue; });
    return free;
  }

 private:
  template <class Visit>
  void for_each_queue(const Stage& stage, Visit visit) {
    for (const Leg& leg : stage.legs) {
      if (leg.finished()) continue;
      for (const int peer : leg.from) visit(claimed_[peer], 1U << leg.in);
      for (const int peer : leg.to) visit(claimed_[peer], 1U << (Channels::kChannels + leg.out));
    }
  }

  std::vector<unsigned> claimed_;
};

}  // namespace

MismatchError disagreement(int rank, std::string_view ours, int peer, std::string_view theirs) {
  const auto our_lines = split(ours, '\n');
  const auto their_lines = split(theirs, '\n');
  const auto differing = std::ranges::mismatch(our_lines, their_lines).in1 - our_lines.begin();
  const std::size_t line = std::max<std::size_t>(differing, 1);
  return MismatchError(cat("ranks disagree: rank ", rank, " called ", summarize(ours, line),
                           ", but rank ", peer, " called ", summarize(theirs, line)));
}

Scheduler::Scheduler(Endpoint& endpoint, const GroupOptions& options)
    : loop_(*endpoint.loop),
      rank_(endpoint.rank),
      size_(endpoint.size),
      max_pending_(max_pending(endpoint.chunk_bytes)),
      timeout_(options.timeout),
      call_timeout_(timeout_ + options.heartbeat_timeout.value_or(SilenceMonitor::kReportAfter)),
      on_failure_(endpoint.on_failure),
      channels_(endpoint),
      service_(channels_, endpoint, [this] { pump_after({}, resuming_); }),
      silence_(channels_, endpoint, options) {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) others_.push_back(peer);
  }
}

void Scheduler::start() {
  channels_.start([this] { pump(); });
  heartbeat();
  watch_progress();
}

void Scheduler::submit(std::unique_ptr<Operation> operation, const Promise& promise) {
  if (error_) {
    operation.reset();
    return promise.finish(error_);
  }
  if (operation->track.collective()) add_agreement(*operation);
  if (running_.empty()) last_progress_ = loop_.now();
  running_.push_back({std::move(operation), promise, false, std::vector<std::uint64_t>(size_)});
  pump();
}

// Descriptions travel beside the first chunks, so agreeing costs no trip of its own.
void Scheduler::add_agreement(Operation& operation) {
  const std::string& ours = operation.description;
  const auto tell = [&ours](auto /*messages*/, const BufferPool& pool) {
    return pool.copy(bytes_of(ours));
  };
  const auto compare = [&ours, this](std::span<const Buffer> messages, auto& /*pool*/) {
    for (std::size_t i = 0; i < messages.size(); ++i) {
      const std::string_view theirs = text_of(messages[i].bytes());
      if (theirs != ours) throw disagreement(rank_, ours, others_[i], theirs);
    }
    return Buffer();
  };
  const Leg telling{.to = others_, .out = kDescriptions, .turns = 1, .run = tell};
  const Leg comparing{.from = others_, .in = kDescriptions, .turns = 1, .run = compare};
  operation.stages.insert(operation.stages.begin(), {Stage{{telling}}, Stage{{comparing}}});
}

void Scheduler::pump() {
  if (!left_) {
    try {
      const auto calls = [this](int peer) {
        return channels_.available(peer, kDescriptions) + channels_.available(peer, kNeighbours) >
               0;
      };
      if (retired_ && running_.empty() && std::ranges::any_of(others_, calls))
        throw Error("it closed its group");
      const bool served = service_.pump();
      const bool moved = take_turns();
      channels_.flush();
      const bool ended = retire_ended();
      const bool more = served || (!running_.empty() && (moved || ended));
      if (more) pump_after({}, resuming_);
      if (!more && awaits_device_) pump_after(kDevicePoll, polling_);
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  }
  if (closing_ && running_.empty() && service_.idle()) {
    leave(std::make_exception_ptr(Error("it closed its group")));
  }
  if (left_ && channels_.alone()) gone_.finish();
}

void Scheduler::pump_after(Duration delay, bool& scheduled) {
  if (std::exchange(scheduled, true)) return;
  after(delay, [this, &scheduled] {
    scheduled = false;
    pump();
  });
}

bool Scheduler::take_turns() {
  awaits_device_ = false;
  if (running_.empty()) return false;
  Claims claims(size_);
  bool moved = false;
  std::vector<std::uint8_t> overlapping(Track::count(size_));
  for (std::size_t index = 0; index < running_.size(); ++index) {
    Running& running = running_[index];
    Operation& operation = *running.operation;
    std::uint8_t& on_track = overlapping[operation.track.number];
    if (on_track == kMaxOverlapping) continue;
    const bool awaits_inputs = operation.device && !operation.device->inputs_ready();
    awaits_device_ |= awaits_inputs;
    if (!running.begun && (awaits_inputs || !can_begin(index))) {
      on_track = kMaxOverlapping;
      continue;
    }
    ++on_track;
    if (!std::exchange(running.begun, true)) {
      operation.activity.begin_execution();
      for (Member& member : operation.members) member.call.open();
    }
    bool worked = false;
    bool unfinished = false;  // Agreement aside, which no fence waits for.
    bool fenced = false;
    for (Stage& stage : operation.stages) {
      if (stage.finished()) continue;
      const bool held = fenced || (stage.fence && unfinished);
      fenced |= stage.fence;
      unfinished |= !is_agreement(stage);
      if (!claims.claim(stage) || held) continue;
      // A turn on a device only queues work, so the next one follows at once.
      while (take_turn(operation, stage)) {
        worked = true;
        if (!stage.unsent.back().second.pending) break;
      }
      worked |= send_ready(running, stage);
    }
    moved |= worked;
    if (!worked) operation.activity.stall();
    if (operation.activity) operation.activity.set_sending(!has_sent(running));
  }
  if (moved) last_progress_ = loop_.now();
  return moved;
}

bool Scheduler::can_begin(std::size_t index) const {
  if (const auto& ready = running_[index].operation->may_begin; ready && !ready()) return false;
  const auto needs_state_of = [&](const auto& earlier) {
    return follows(*running_[index].operation, *earlier);
  };
  if (std::ranges::any_of(uncommitted_, needs_state_of)) return false;
  return std::none_of(running_.begin(), running_.begin() + static_cast<std::ptrdiff_t>(index),
                      [&](const Running& earlier) {
                        return depends_on(*running_[index].operation, *earlier.operation);
                      });
}

bool Scheduler::has_room(const Leg& leg) const {
  return std::ranges::all_of(leg.to, [&](int peer) { return channels_.can_send(peer, leg.out); });
}

bool Scheduler::take_turn(Operation& operation, Stage& stage) {
  if (stage.exhausted() || stage.unsent.size() == max_pending_) return false;
  Leg& leg = stage.current();
  // A peer's chunks mean nothing until it is known to be in the same operation.
  const bool may_read = leg.from.empty() || leg.in == kDescriptions || agreed(operation);
  const auto has_message = [&](int peer) { return channels_.available(peer, leg.in) > 0; };
  if (!may_read || !std::ranges::all_of(leg.from, has_message) || !has_room(leg)) return false;

  for (const int peer : leg.from) messages_.push_back(channels_.take(peer, leg.in));
  ++leg.done;
  ++stage.turn;
  const trace::Activity::Step step(operation.activity, leg.activity);
  stage.unsent.emplace_back(&leg, leg.run(messages_, channels_.pool()));
  messages_.clear();
  return true;
}

bool Scheduler::send_ready(Running& running, Stage& stage) {
  // Work that no peer waits for is left to fill its batch, as long as more turns can come.
  const auto is_urgent = [&] {
    return stage.exhausted() || stage.unsent.size() == max_pending_ ||
           std::ranges::any_of(stage.legs, [](const Leg& leg) { return !leg.to.empty(); });
  };
  std::size_t count = 0;
  for (auto& [leg, outcome] : stage.unsent) {
    if (outcome.pending && is_urgent()) outcome.pending->batch().launch();
    const bool ready = !outcome.pending || outcome.pending->batch().ready();
    awaits_device_ |= !ready && outcome.pending->batch().launched();
    if (!ready || !has_room(*leg)) break;
    if (outcome.pending) outcome.pending->finish();
    for (const int peer : leg->to) {
      channels_.send(peer, leg->out, outcome.message);
      if (peer == rank_) continue;
      running.sent_through[peer] = channels_.counters(peer).queued;
      running.operation->activity.set_sending(true);
    }
    ++leg->sent;
    ++count;
  }
  stage.unsent.erase(stage.unsent.begin(),
                     stage.unsent.begin() + static_cast<std::ptrdiff_t>(count));
  return count > 0;
}

// A peer that has gone fails an operation only if it had not done its share: a rank may exit as
// soon as its own last operation ends.
void Scheduler::check_peers(const Operation& operation) const {
  for (const int peer : others_) {
    const auto& departure = channels_.departure(peer);
    if (!departure) continue;
    std::exception_ptr reason;
    if (departure->close_message) {
      ByteReader reader(departure->close_message->bytes(), "farewell");
      const bool missed_it = reader.get<std::uint64_t>() <= collectives_completed_;
      reason = get_error(reader);
      if (missed_it && operation.track.collective()) std::rethrow_exception(reason);
    }
    if (!needs(operation, peer)) continue;
    if (reason) std::rethrow_exception(reason);
    throw PeerLostError(peer, cat("rank ", rank_, " lost rank ", peer, ": ", departure->why));
  }
}

bool Scheduler::needs(const Operation& operation, int peer) const {
  const auto lists = [peer](const std::vector<int>& ranks) {
    return std::ranges::find(ranks, peer) != ranks.end();
  };
  const auto needed_by = [&](const Leg& leg) {
    const bool is_owed =
        lists(leg.from) && channels_.available(peer, leg.in) < leg.turns - leg.done;
    return !leg.finished() && (lists(leg.to) || is_owed);
  };
  return std::ranges::any_of(operation.stages, [&](const Stage& stage) {
    return std::ranges::any_of(stage.legs, needed_by);
  });
}

bool Scheduler::has_sent(const Running& running) const {
  return std::ranges::all_of(others_, [&](int peer) {
    return channels_.departure(peer) || channels_.counters(peer).sent >= running.sent_through[peer];
  });
}

// Its messages must be out of this process too, which may exit without closing the group.
bool Scheduler::has_ended(const Running& running) const {
  check_peers(*running.operation);
  return running.begun && std::ranges::all_of(running.operation->stages, &Stage::finished) &&
         has_sent(running);
}

bool Scheduler::retire_ended() {
  const std::uint64_t before = completed_;
  std::vector<bool> held_up(Track::count(size_));
  for (auto running = running_.begin(); running != running_.end();) {
    const Track track = running->operation->track;
    if (held_up[track.number] || !has_ended(*running)) {
      held_up[track.number] = true;
      ++running;
      continue;
    }
    commit(std::move(running->operation));
    const Promise promise = running->promise;
    running = running_.erase(running);
    ++completed_;
    collectives_completed_ += track.collective();
    last_progress_ = loop_.now();
    promise.finish();
  }
  return completed_ != before;
}

void Scheduler::commit(std::unique_ptr<Operation> operation) {
  if (operation->continued) {
    const trace::Activity ended = std::move(operation->activity);
    uncommitted_.push_back(std::move(operation));
    return;
  }
  const auto advance_streams = [](Operation& ended) {
    for (Member& member : ended.members) member.call.commit(member.finite);
  };
  if (operation->track.number == Track::neighbours().number) {
    for (const auto& earlier : std::exchange(uncommitted_, {})) advance_streams(*earlier);
  }
  advance_streams(*operation);
  if (operation->on_end) operation->on_end();
}

void Scheduler::close(bool drain) {
  closing_ = true;
  if (!drain && !(running_.empty() && service_.idle()))
    abort("the group was closed during an operation");
  pump();
}

void Scheduler::retire() {
  retired_ = true;
  pump();
}

void Scheduler::abort(const std::string& why) {
  fail(std::make_exception_ptr(Error(why)));
  after(kLingerAfterAbort, [this] { hang_up(); });
}

void Scheduler::fail(const std::exception_ptr& error) {
  if (error_) return;
  error_ = error;
  if (on_failure_) on_failure_();
  // First the streams are released and the peers told, as a caller who wakes may at once exit.
  std::vector<Promise> promises;
  for (const Running& running : running_) promises.push_back(running.promise);
  running_.clear();
  uncommitted_.clear();
  messages_.clear();
  leave(error);
  for (const Promise& promise : promises) promise.finish(error);
}

void Scheduler::leave(const std::exception_ptr& reason) {
  if (std::exchange(left_, true)) return;
  // The farewell may be behind much data, or an outage.
  after(timeout_, [this] { hang_up(); });
  ByteWriter close_message;
  put_error(close_message.put(collectives_completed_), reason, rank_);
  channels_.leave(channels_.pool().copy(close_message.bytes()));
  service_.stop(reason);
  if (channels_.alone()) gone_.finish();
}

void Scheduler::hang_up() {
  channels_.disconnect_all();
  gone_.finish();
}

void Scheduler::watch_progress() {
  if (left_) return;
  after(timeout_ / kChecksPerTimeout, [this] { watch_progress(); });
  const std::uint64_t progress_counter = channels_.progress_counter();
  if (std::exchange(odometer_, progress_counter) != progress_counter)
    last_progress_ = last_traffic_ = loop_.now();
  service_.expire(last_traffic_, call_timeout_);
  if (running_.empty() || loop_.now() - last_progress_ < timeout_) return;
  const Operation& stuck = *running_.front().operation;
  for (const int peer : others_) {
    // A collective may be waiting for a rank that in turn waits for the silent one.
    const bool involved = stuck.track.collective() || needs(stuck, peer);
    if (!involved || !channels_.connected(peer) || !silence_.is_silent(peer)) continue;
    silence_.disconnect(peer);
    return fail(service_.loss_of(peer));
  }
  fail(std::make_exception_ptr(TimeoutError(cat("rank ", rank_, " waited ", describe(timeout_),
                                                " for ", describe_ranks(awaited_ranks(stuck)),
                                                " in ", summarize(stuck.description)))));
}

std::vector<int> Scheduler::awaited_ranks(const Operation& operation) const {
  std::set<int> ranks;
  for (const Stage& stage : operation.stages) {
    for (const Leg& leg : stage.legs) {
      if (leg.exhausted() || (!agreed(operation) && leg.in != kDescriptions)) continue;
      for (const int peer : leg.from) {
        if (channels_.available(peer, leg.in) == 0) ranks.insert(peer);
      }
      if (!operation.track.collective()) ranks.insert(leg.to.begin(), leg.to.end());
    }
  }
  ranks.erase(rank_);
  return ranks.empty() ? others_ : std::vector(ranks.begin(), ranks.end());
}

void Scheduler::heartbeat() {
  if (gone().done() || others_.empty()) return;
  after(silence_.period(), [this] { heartbeat(); });
  silence_.beat([this](int peer) { return need_of(peer); });
  pump();
}

SilenceMonitor::Need Scheduler::need_of(int peer) const {
  using Need = SilenceMonitor::Need;
  // A socket that is closed during an outage would be reset, and lose what it still holds.
  if (left_)
    return error_ || channels_.has_received_all(peer) ? Need::kNothingMore : Need::kLastReceipt;
  const auto awaits_peer = [&](const Running& running) {
    return needs(*running.operation, peer) ||
           channels_.counters(peer).sent < running.sent_through[peer];
  };
  return service_.in_use() || std::ranges::any_of(running_, awaits_peer) ? Need::kAwaited
                                                                         : Need::kNothingYet;
}

void Scheduler::after(Duration delay, EventLoop::Task task) {
  auto guarded = [weak = weak_from_this(), task = std::move(task)] {
    if (const auto self = weak.lock()) task();
  };
  delay > Duration() ? loop_.post_after(delay, std::move(guarded)) : loop_.post(std::move(guarded));
}

GroupStats Scheduler::stats() const {
  GroupStats stats{completed_, std::vector<std::uint64_t>(size_),
                   std::vector<std::uint64_t>(size_)};
  for (const int peer : others_) {
    stats.bytes_sent_to[peer] = channels_.counters(peer).sent;
    stats.bytes_received_from[peer] = channels_.counters(peer).received;
  }
  return stats;
}

}  // namespace thinwire
