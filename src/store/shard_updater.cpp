#include "store/shard_updater.h"

#include <algorithm>
#include <climits>

namespace thinwire::kv {

std::exception_ptr WorkerSet::timeout(int worker, const std::vector<int>& awaited,
                                      std::string_view what) const {
  return std::make_exception_ptr(
      TimeoutError(cat("rank ", worker, " waited ", describe(config.timeout), " for ",
                       describe_ranks(awaited), " ", what)));
}

ShardUpdater::ShardUpdater(std::string key, Shard shard, const WorkerSet& worker_set, int rank,
                           std::vector<int> servers,
                           std::function<void(int, const Sequencer::Notice&)> send)
    : key_(std::move(key)),
      shard_(std::move(shard)),
      worker_set_(worker_set),
      workers_(worker_set.size()),
      // In sync mode every shard already applies the updates in the same order.
      sequencer_(rank, worker_set.synchronous() ? std::vector{rank} : std::move(servers),
                 worker_set.size(),
                 {std::move(send), [this](int worker, int lost) { abort(worker, lost); }}) {}

ShardUpdater::Position ShardUpdater::after_piece(std::uint64_t push, std::size_t offset) const {
  return offset + 1 < shard_.pieces().count ? Position{push, offset + 1} : Position{push + 1, 0};
}

void ShardUpdater::push(int worker, const PushHeader& header, const Buffer& payload,
                        RpcService::ResponseCallback respond, Duration now) {
  Worker& state = workers_[worker];
  if (state.aborted) return respond({}, state.aborted);
  const bool dense = header.form == GradientForm::kPiece;
  const Position position{header.number,
                          dense ? shard_.checked_piece(header.piece) - shard_.pieces().first : 0};
  const Position next =
      dense ? after_piece(position.first, position.second) : Position{header.number + 1, 0};
  if (position > state.arrived) throw DecodeError("a part of its pushes is missing");
  const bool is_new = position == state.arrived;
  if (is_new) {
    try {
      state.queue.push_back(shard_.read_gradient(header, payload));
    } catch (const Error& error) {
      return refuse_pushes(worker, error, respond);
    }
    state.arrived = next;
  }
  if (next.second != 0) {
    respond({.priority = INT_MAX}, nullptr);  // The worker may be waiting to send more.
  } else {
    const auto make_response = [&state] { return Message{serialize(state.status)}; };
    state.pushes.emplace(next, PendingRequest{make_response, std::move(respond), now});
  }
  if (worker_set_.synchronous()) {
    apply_arrived(workers_, next.first + 1);
  } else if (is_new && next.second == 0) {
    sequencer_.submit(worker, [this, &state, end = next.first] {
      apply_arrived({&state, 1}, end);
    });
  }
  release();
}

void ShardUpdater::refuse_pushes(int worker, const Error& cause,
                                 const RpcService::ResponseCallback& respond) {
  Worker& state = workers_[worker];
  state.aborted = std::make_exception_ptr(
      MismatchError(cat("rank ", sequencer_.rank(), ", a server of key ", printable(key_),
                        ", cannot read a push of rank ", worker, ": ", cause.what())));
  respond({}, state.aborted);
  if (!worker_set_.synchronous()) sequencer_.abort(worker, sequencer_.rank());
  release();
}

void ShardUpdater::snapshot(Shard::SnapshotId id, Contents contents,
                            RpcService::ResponseCallback respond, Duration now) {
  Worker& state = workers_[id.first];
  if (state.aborted) return respond({}, state.aborted);
  const Position position{id.second, 0};
  state.snapshots.emplace(position, PendingRequest{nullptr, std::move(respond), now});
  sequencer_.submit(id.first, [this, &state, id, contents, position] {
    const auto request = state.snapshots.extract(position);
    if (!request) return;  // The request has timed out.
    shard_.take_snapshot(id, contents);
    request.mapped().respond({serialize(progress())}, nullptr);
  });
}

Progress ShardUpdater::progress() const {
  Progress sum;
  for (const Worker& worker : workers_) {
    sum.pushes += worker.applied.first;
    sum.pieces += worker.applied.second;
  }
  return sum;
}

void ShardUpdater::abort(int worker, int lost) {
  Worker& state = workers_[worker];
  if (!state.aborted) {
    state.aborted = std::make_exception_ptr(PeerLostError(
        lost, cat("rank ", worker, " lost rank ", lost, ", a server of key ", printable(key_))));
  }
  state.queue.clear();
  for (const auto& [position, request] : std::exchange(state.snapshots, {}))
    request.respond({}, state.aborted);
  release();
}

void ShardUpdater::pull(int worker, const PullHeader& header,
                        std::function<Message()> make_response,
                        RpcService::ResponseCallback respond, Duration now) {
  Position position{header.pushes_before, 0};
  if (header.piece != PullHeader::kRows && header.pushes_before > 0)
    position = after_piece(header.pushes_before - 1, header.piece - shard_.pieces().first);
  Worker& state = workers_[worker];
  state.pulls.emplace(position, PendingRequest{std::move(make_response), std::move(respond), now,
                                               header.pushes_before});
  release(state, state.pulls);
}

void ShardUpdater::begin_update(std::span<Worker> members, std::span<const Gradient* const> parts) {
  const auto any_is = [&](GradientForm form) {
    return std::ranges::any_of(parts, [form](const Gradient* part) { return part->form == form; });
  };
  PushStatus status =
      any_is(GradientForm::kNonFinite) ? PushStatus::kSkipped : PushStatus::kApplied;
  if (std::ranges::all_of(
          parts, [](const Gradient* part) { return part->form == GradientForm::kNoGradient; }))
    status = PushStatus::kNoGradient;
  const bool needs_optimizer =
      !worker_set_.synchronous() || std::ranges::any_of(parts, &Gradient::needs_optimizer);
  if (needs_optimizer && rule_.kind == OptimizerKind::kReplace) status = PushStatus::kNoOptimizer;
  const bool no_update = status != PushStatus::kApplied ||
                         (!worker_set_.synchronous() && any_is(GradientForm::kNoRows));
  members[0].update = no_update ? std::nullopt : std::optional(shard_.begin_update(rule_));
  for (Worker& member : members) member.status = status;
}

void ShardUpdater::apply_arrived(std::span<Worker> members, std::uint64_t end) {
  std::vector<const Gradient*> parts(members.size());
  while (members[0].applied.first < end &&
         std::ranges::none_of(members, [](const Worker& member) { return member.queue.empty(); })) {
    for (std::size_t i = 0; i < members.size(); ++i) parts[i] = &members[i].queue.front();
    const auto [push, offset] = members[0].applied;
    if (offset == 0) begin_update(members, parts);
    const std::optional<Update>& update = members[0].update;
    const bool by_piece =
        (update && !update->rule.lazy) || std::ranges::any_of(parts, [](const Gradient* part) {
          return part->form == GradientForm::kPiece;
        });
    if (update && by_piece) shard_.update_piece(*update, shard_.pieces().first + offset, parts);
    if (update && !by_piece) shard_.update_rows(*update, parts);
    const Position next = by_piece ? after_piece(push, offset) : Position{push + 1, 0};
    for (Worker& member : members) {
      if (next.second == 0 || member.queue.front().form == GradientForm::kPiece)
        member.queue.pop_front();
      member.applied = next;
    }
    release();  // Serve waiting pulls before the next update changes the values.
  }
}

std::vector<int> ShardUpdater::awaited_workers(Position position,
                                               const PendingRequest& request) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < worker_set_.size(); ++rank) {
    const Worker& other = workers_[rank];
    const bool stale = request.pushes_before > other.applied.first &&
                       request.pushes_before - other.applied.first > worker_set_.config.staleness;
    if (worker_set_.synchronous() ? other.arrived < position : stale && !worker_set_.departed[rank])
      ranks.push_back(rank);
  }
  return ranks;
}

void ShardUpdater::release() {
  for (Worker& worker : workers_) {
    release(worker, worker.pushes);
    release(worker, worker.pulls);
  }
}

void ShardUpdater::release(Worker& worker, PendingRequests& requests) {
  while (!requests.empty()) {
    const auto& [position, first] = *requests.begin();
    std::exception_ptr error = worker.applied < position ? worker.aborted : nullptr;
    const std::vector<int> ranks = awaited_workers(position, first);
    for (const int rank : ranks) {
      if (!error) error = worker_set_.departed[rank];
      if (!error && worker_set_.synchronous()) error = workers_[rank].aborted;
    }
    if (!error && (worker.applied < position || !ranks.empty())) return;
    const PendingRequest request = std::move(requests.extract(requests.begin()).mapped());
    Message message;
    try {
      if (!error) message = request.make_response();
    } catch (const std::exception& failure) {
      error = std::make_exception_ptr(MismatchError(failure.what()));
    }
    request.respond(std::move(message), error);
  }
}

void ShardUpdater::expire(Duration deadline) {
  for (int rank = 0; rank < worker_set_.size(); ++rank) {
    Worker& worker = workers_[rank];
    for (PendingRequests* requests : {&worker.pushes, &worker.pulls, &worker.snapshots}) {
      std::erase_if(*requests, [&](const auto& entry) {
        const auto& [position, request] = entry;
        if (request.since > deadline) return false;
        const std::vector<int> late = awaited_workers(position, request);
        request.respond(
            {}, late.empty()
                    ? worker_set_.timeout(rank, sequencer_.servers(), cat("to serve key ", key_))
                    : worker_set_.timeout(rank, late, cat("to push key ", key_)));
        return true;
      });
    }
  }
}

}  // namespace thinwire::kv
