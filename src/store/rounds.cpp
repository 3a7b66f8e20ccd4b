#include "store/rounds.h"

#include <algorithm>

namespace thinwire::kv {

std::exception_ptr Team::timeout(int worker, const std::vector<int>& awaited,
                                 std::string_view what) const {
  return std::make_exception_ptr(
      TimeoutError(cat("rank ", worker, " waited ", describe(terms.timeout), " for ",
                       describe_ranks(awaited), " ", what)));
}

Rounds::Rounds(std::string key, Shard shard, const Team& team, int rank, std::vector<int> servers,
               std::function<void(int, const Sequencer::Notice&)> send)
    : key_(std::move(key)),
      shard_(std::move(shard)),
      team_(team),
      workers_(team.size()),
      // In sync mode the rounds already give every shard the same order.
      sequencer_(rank, team.synchronous() ? std::vector{rank} : std::move(servers), team.size(),
                 {std::move(send), [this](int worker, int lost) { abort(worker, lost); }}) {}

Rounds::Position Rounds::after_piece(std::uint64_t push, std::size_t offset) const {
  return offset + 1 < shard_.pieces().count ? Position{push, offset + 1} : Position{push + 1, 0};
}

void Rounds::push(int worker, const PushTag& tag, const Buffer& body, RpcService::Answer answer,
                  Duration now) {
  Worker& own = workers_[worker];
  if (own.aborted) return answer({}, own.aborted);
  const bool dense = tag.form == Form::kPiece;
  const Position position{tag.number,
                          dense ? shard_.checked(tag.piece) - shard_.pieces().first : 0};
  const Position next =
      dense ? after_piece(position.first, position.second) : Position{tag.number + 1, 0};
  if (position > own.arrived) throw DecodeError("a part of its pushes is missing");
  const bool is_new = position == own.arrived;
  if (is_new) {
    own.queue.push_back(shard_.read_gradient(tag, body));
    own.arrived = next;
  }
  if (next.second != 0) {
    answer({}, nullptr);
  } else {
    const auto respond = [&own] { return Message{serialize(own.verdict)}; };
    own.pushes.emplace(next, Waiter{respond, std::move(answer), now});
  }
  if (team_.synchronous()) {
    advance(workers_, next.first + 1);
  } else if (is_new && next.second == 0) {
    sequencer_.submit(worker, [this, &own, end = next.first] { advance({&own, 1}, end); });
  }
  release();
}

void Rounds::snapshot(Shard::SnapshotId id, Contents contents, RpcService::Answer answer,
                      Duration now) {
  Worker& own = workers_[id.first];
  if (own.aborted) return answer({}, own.aborted);
  const Position position{id.second, 0};
  own.snapshots.emplace(position, Waiter{nullptr, std::move(answer), now});
  sequencer_.submit(id.first, [this, &own, id, contents, position] {
    const auto waiter = own.snapshots.extract(position);
    if (!waiter) return;  // It has timed out.
    shard_.take_snapshot(id, contents);
    waiter.mapped().answer({serialize(progress())}, nullptr);
  });
}

Progress Rounds::progress() const {
  Progress sum;
  for (const Worker& worker : workers_) {
    sum.pushes += worker.applied.first;
    sum.pieces += worker.applied.second;
  }
  return sum;
}

void Rounds::abort(int worker, int lost) {
  Worker& own = workers_[worker];
  own.aborted = std::make_exception_ptr(PeerLostError(
      lost, cat("rank ", worker, " lost rank ", lost, ", a server of key ", printable(key_))));
  own.queue.clear();
  for (const auto& [position, waiter] : std::exchange(own.snapshots, {}))
    waiter.answer({}, own.aborted);
  release();
}

void Rounds::pull(int worker, const PullTag& tag, std::function<Message()> respond,
                  RpcService::Answer answer, Duration now) {
  Position position{tag.after, 0};
  if (tag.piece != PullTag::kRows && tag.after > 0)
    position = after_piece(tag.after - 1, tag.piece - shard_.pieces().first);
  Worker& own = workers_[worker];
  own.pulls.emplace(position, Waiter{std::move(respond), std::move(answer), now, tag.after});
  release(own, own.pulls);
}

void Rounds::begin(std::span<Worker> members, std::span<const Gradient* const> parts) {
  const auto any_is = [&](Form form) {
    return std::ranges::any_of(parts, [form](const Gradient* part) { return part->form == form; });
  };
  Verdict verdict = any_is(Form::kSpoilt) ? Verdict::kSkipped : Verdict::kApplied;
  if (std::ranges::all_of(parts, [](const Gradient* part) { return part->form == Form::kAbsent; }))
    verdict = Verdict::kNoGradient;
  const bool needs_optimizer =
      !team_.synchronous() || std::ranges::any_of(parts, &Gradient::needs_optimizer);
  if (needs_optimizer && rule_.kind == Kind::kReplace) verdict = Verdict::kNoOptimizer;
  const bool idle = verdict != Verdict::kApplied || (!team_.synchronous() && any_is(Form::kNoRows));
  members[0].update = idle ? std::nullopt : std::optional(shard_.begin_update(rule_));
  for (Worker& member : members) member.verdict = verdict;
}

void Rounds::advance(std::span<Worker> members, std::uint64_t end) {
  std::vector<const Gradient*> parts(members.size());
  while (members[0].applied.first < end &&
         std::ranges::none_of(members, [](const Worker& member) { return member.queue.empty(); })) {
    for (std::size_t i = 0; i < members.size(); ++i) parts[i] = &members[i].queue.front();
    const auto [push, offset] = members[0].applied;
    if (offset == 0) begin(members, parts);
    const std::optional<Update>& update = members[0].update;
    const bool by_piece =
        (update && !update->rule.lazy) ||
        std::ranges::any_of(parts, [](const Gradient* part) { return part->form == Form::kPiece; });
    if (update && by_piece) shard_.update_piece(*update, shard_.pieces().first + offset, parts);
    if (update && !by_piece) shard_.update_rows(*update, parts);
    const Position next = by_piece ? after_piece(push, offset) : Position{push + 1, 0};
    for (Worker& member : members) {
      if (next.second == 0 || member.queue.front().form == Form::kPiece) member.queue.pop_front();
      member.applied = next;
    }
    release();  // Before the next round changes what they are to see.
  }
}

std::vector<int> Rounds::awaited(Position position, const Waiter& waiter) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < team_.size(); ++rank) {
    const Worker& other = workers_[rank];
    const bool stale = waiter.after > other.applied.first &&
                       waiter.after - other.applied.first > team_.terms.staleness;
    if (team_.synchronous() ? other.arrived < position : stale && !team_.gone[rank])
      ranks.push_back(rank);
  }
  return ranks;
}

void Rounds::release() {
  for (Worker& worker : workers_) {
    release(worker, worker.pushes);
    release(worker, worker.pulls);
  }
}

void Rounds::release(Worker& worker, Waiters& waiters) {
  while (!waiters.empty()) {
    const auto& [position, first] = *waiters.begin();
    std::exception_ptr error = worker.applied < position ? worker.aborted : nullptr;
    const std::vector<int> ranks = awaited(position, first);
    for (const int rank : ranks) error = error ? error : team_.gone[rank];
    if (!error && (worker.applied < position || !ranks.empty())) return;
    const Waiter waiter = std::move(waiters.extract(waiters.begin()).mapped());
    Message message;
    try {
      if (!error) message = waiter.respond();
    } catch (const std::exception& refusal) {
      error = std::make_exception_ptr(MismatchError(refusal.what()));
    }
    waiter.answer(std::move(message), error);
  }
}

void Rounds::expire(Duration deadline) {
  for (int rank = 0; rank < team_.size(); ++rank) {
    Worker& worker = workers_[rank];
    for (Waiters* waiters : {&worker.pushes, &worker.pulls, &worker.snapshots}) {
      std::erase_if(*waiters, [&](const auto& entry) {
        const auto& [position, waiter] = entry;
        if (waiter.since > deadline) return false;
        const std::vector<int> late = awaited(position, waiter);
        waiter.answer(
            {}, late.empty() ? team_.timeout(rank, sequencer_.servers(), cat("to serve key ", key_))
                             : team_.timeout(rank, late, cat("to push key ", key_)));
        return true;
      });
    }
  }
}

}  // namespace thinwire::kv
