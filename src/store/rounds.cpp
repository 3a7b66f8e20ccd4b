#include "store/rounds.h"

#include <algorithm>

namespace thinwire::kv {

std::exception_ptr Team::timeout(int worker, const std::vector<int>& awaited,
                                 std::string_view what) const {
  return std::make_exception_ptr(
      TimeoutError(cat("rank ", worker, " waited ", describe(terms.timeout), " for ",
                       describe_ranks(awaited), " ", what)));
}

Rounds::Position Rounds::after_piece(std::uint64_t push, std::size_t offset) const {
  return offset + 1 < shard_.pieces().count ? Position{push, offset + 1} : Position{push + 1, 0};
}

void Rounds::push(int worker, const PushTag& tag, const Buffer& body, Service::Answer answer,
                  Duration now) {
  Worker& own = workers_[worker];
  const bool dense = tag.form == Form::kPiece;
  const Position position{tag.number,
                          dense ? shard_.checked(tag.piece) - shard_.pieces().first : 0};
  const Position next =
      dense ? after_piece(position.first, position.second) : Position{tag.number + 1, 0};
  if (position > own.arrived) throw DecodeError("a part of its pushes is missing");
  if (position == own.arrived) {
    own.queue.push_back(shard_.read_gradient(tag, body));
    own.arrived = next;
  }
  if (next.second != 0) {
    answer({}, nullptr);
  } else {
    const auto respond = [&own] { return Message{ByteWriter().put(own.verdict).take()}; };
    own.pushes.emplace(next, Waiter{respond, std::move(answer), now});
  }
  advance(team_.synchronous() ? std::span(workers_) : std::span(&own, 1));
  release();
}

void Rounds::pull(int worker, const PullTag& tag, std::function<Message()> respond,
                  Service::Answer answer, Duration now) {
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
  if (!team_.synchronous() && rule_.kind == Kind::kReplace) verdict = Verdict::kNoOptimizer;
  const bool idle = verdict != Verdict::kApplied || (!team_.synchronous() && any_is(Form::kNoRows));
  members[0].update = idle ? std::nullopt : std::optional(shard_.begin_update(rule_));
  for (Worker& member : members) member.verdict = verdict;
}

void Rounds::advance(std::span<Worker> members) {
  std::vector<const Gradient*> parts(members.size());
  while (std::ranges::none_of(members, [](const Worker& member) { return member.queue.empty(); })) {
    for (std::size_t i = 0; i < members.size(); ++i) parts[i] = &members[i].queue.front();
    const auto [push, offset] = members[0].applied;
    if (offset == 0) begin(members, parts);
    const std::optional<Update>& update = members[0].update;
    const bool by_piece =
        (update && !update->rule.lazy) ||
        std::ranges::any_of(parts, [](const Gradient* part) { return part->form == Form::kPiece; });
    const bool finite =
        !update || (by_piece ? shard_.update_piece(*update, shard_.pieces().first + offset, parts)
                             : shard_.update_rows(*update, parts));
    const Position next = by_piece ? after_piece(push, offset) : Position{push + 1, 0};
    for (Worker& member : members) {
      if (next.second == 0 || member.queue.front().form == Form::kPiece) member.queue.pop_front();
      if (!finite) member.verdict = Verdict::kSkipped;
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
    std::exception_ptr error;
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
    for (Waiters* waiters : {&workers_[rank].pushes, &workers_[rank].pulls}) {
      std::erase_if(*waiters, [&](const auto& entry) {
        const auto& [position, waiter] = entry;
        if (waiter.since > deadline) return false;
        waiter.answer({},
                      team_.timeout(rank, awaited(position, waiter), cat("to push key ", key_)));
        return true;
      });
    }
  }
}

}  // namespace thinwire::kv
