#pragma once

// Decides when a shard applies pushes and responds to pulls.

#include <deque>

#include "store/sequencer.h"
#include "store/shard.h"

namespace thinwire::kv {

/// A server's view of its store's workers.
struct WorkerSet {
  bool synchronous() const { return config.synchronous != 0; }
  int size() const { return static_cast<int>(departed.size()); }
  /// The error for a `worker` that has waited too long for the `awaited` ranks.
  std::exception_ptr timeout(int worker, const std::vector<int>& awaited,
                             std::string_view what) const;

  StoreConfig config{};
  /// For each worker: null, or the error that reports its departure.
  std::vector<std::exception_ptr> departed;
};

/// Orders the events on one shard: which pushes form an update, and which requests wait for it.
///
/// Sync mode updates piece by piece, so the first pieces are pulled while the last are still being
/// pushed. Async mode must survive the loss of a worker, so it applies a push only once all of the
/// key's servers have received their whole part.
class ShardUpdater {
 public:
  /// This shard is on `rank`, which is one of the key's `servers`. `send` reaches the other
  /// servers.
  ShardUpdater(std::string key, Shard shard, const WorkerSet& worker_set, int rank,
               std::vector<int> servers, std::function<void(int, const Sequencer::Notice&)> send);
  ShardUpdater(const ShardUpdater&) = delete;
  ShardUpdater& operator=(const ShardUpdater&) = delete;

  Shard& shard() { return shard_; }
  Sequencer& sequencer() { return sequencer_; }
  void set_rule(const UpdateRule& rule) { rule_ = rule; }

  /// Takes one message of a push. A duplicate message gets a response, and is otherwise ignored.
  void push(int worker, const PushHeader& header, const Buffer& payload,
            RpcService::ResponseCallback respond, Duration now);
  /// Calls `make_response` once the shard has applied the pushes that the pull must reflect.
  void pull(int worker, const PullHeader& header, std::function<Message()> make_response,
            RpcService::ResponseCallback respond, Duration now);
  /// Responds once the shard has taken the snapshot, between the same pushes as the other shards.
  void snapshot(Shard::SnapshotId id, Contents contents, RpcService::ResponseCallback respond,
                Duration now);
  /// Responds to all pushes and pulls that no longer need to wait, as after a worker has departed.
  void release();
  /// Fails the requests that have waited since before `deadline`. Such a push is still applied
  /// later.
  void expire(Duration deadline);

 private:
  /// A point in a worker's pushes: a count of whole pushes, and a count of pieces of the next.
  using Position = std::pair<std::uint64_t, std::size_t>;

  /// A request whose response waits for an update.
  struct PendingRequest {
    std::function<Message()> make_response;
    RpcService::ResponseCallback respond;
    Duration since;                   ///< The time of arrival.
    std::uint64_t pushes_before = 0;  // The worker's pushes before a pull, for bounded staleness.
  };
  /// By the position that each waits for.
  using PendingRequests = std::multimap<Position, PendingRequest>;

  /// One worker's pushes and waiting requests.
  struct Worker {
    std::deque<Gradient> queue;  ///< Messages that have arrived, and are not yet applied.
    Position arrived;
    Position applied;
    std::optional<Update> update;  // The update of the current push, unless that is skipped.
    PushStatus status = PushStatus::kApplied;
    PendingRequests pushes;
    PendingRequests pulls;
    PendingRequests snapshots;   // The position holds the snapshot's number.
    std::exception_ptr aborted;  // If set, why no further push of the worker can be applied.
  };

  /// The position that follows piece `offset` of the shard in push number `push`.
  Position after_piece(std::uint64_t push, std::size_t offset) const;
  /// Applies what has arrived from all `members`, until they have `end` pushes applied. The members
  /// are all workers in sync mode, and one worker in async mode.
  void apply_arrived(std::span<Worker> members, std::uint64_t end);
  /// Fails a push that cannot be decoded, and all that would wait for it or for a later one.
  void refuse_pushes(int worker, const Error& cause, const RpcService::ResponseCallback& respond);
  /// Fails the worker's requests, because the worker can no longer reach the server `lost`.
  void abort(int worker, int lost);
  Progress progress() const;
  /// Decides the status of the update that starts with `parts`, and prepares the optimizer's step.
  void begin_update(std::span<Worker> members, std::span<const Gradient* const> parts);
  void release(Worker& worker, PendingRequests& requests);
  /// The workers whose pushes the request still waits for.
  std::vector<int> awaited_workers(Position position, const PendingRequest& request) const;

  const std::string key_;
  Shard shard_;
  const WorkerSet& worker_set_;
  UpdateRule rule_;
  std::vector<Worker> workers_;
  Sequencer sequencer_;
};

}  // namespace thinwire::kv
