#pragma once

#include <deque>

#include "store/sequencer.h"
#include "store/shard.h"

namespace thinwire::kv {

/// What a server knows of its store's workers.
struct Team {
  bool synchronous() const { return terms.synchronous != 0; }
  int size() const { return static_cast<int>(gone.size()); }
  /// For a wait that has seen no progress.
  std::exception_ptr timeout(int worker, const std::vector<int>& awaited,
                             std::string_view what) const;

  Terms terms{};
  std::vector<std::exception_ptr> gone;  ///< For each worker, the error that names it, if it has.
};

/// The order of events on one shard: whose pushes make an update, and who waits for it.
///
/// Sync mode updates piece by piece, so the first pieces flow back while the last are still on
/// their way. Async mode outlives its workers, so it applies a push only once all of the key's
/// servers have the whole of it.
class Rounds {
 public:
  /// This shard is on `rank`, which is one of the key's `servers`. `send` reaches the others.
  Rounds(std::string key, Shard shard, const Team& team, int rank, std::vector<int> servers,
         std::function<void(int, const Sequencer::Notice&)> send);
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;

  Shard& shard() { return shard_; }
  Sequencer& sequencer() { return sequencer_; }
  void set_rule(const Rule& rule) { rule_ = rule; }

  /// A message that has come before is answered, and otherwise ignored.
  void push(int worker, const PushTag& tag, const Buffer& body, RpcService::Answer answer,
            Duration now);
  /// `respond` is called once the worker may see what it asks for.
  void pull(int worker, const PullTag& tag, std::function<Message()> respond,
            RpcService::Answer answer, Duration now);
  /// Answers once the shard has taken the snapshot, between the same pushes as the other shards.
  void snapshot(Shard::SnapshotId id, Contents contents, RpcService::Answer answer, Duration now);
  /// Answers all that can be answered, as after a worker has gone.
  void release();
  /// Fails those who have waited since before `deadline`. Their pushes still count.
  void expire(Duration deadline);

 private:
  /// So many whole pushes, and so many pieces of the next.
  using Position = std::pair<std::uint64_t, std::size_t>;

  struct Waiter {
    std::function<Message()> respond;
    RpcService::Answer answer;
    Duration since;
    std::uint64_t after = 0;  // For bounded staleness.
  };
  using Waiters = std::multimap<Position, Waiter>;

  struct Worker {
    std::deque<Gradient> queue;
    Position arrived;
    Position applied;
    std::optional<Update> update;  // That of its current push, unless it is left out.
    Verdict verdict = Verdict::kApplied;
    Waiters pushes;
    Waiters pulls;
    Waiters snapshots;           // At the position of their number.
    std::exception_ptr aborted;  // Why none of its further pushes can be applied.
  };

  Position after_piece(std::uint64_t push, std::size_t offset) const;
  /// Applies what has arrived from all members, up to their push number `end`.
  void advance(std::span<Worker> members, std::uint64_t end);
  void abort(int worker, int lost);
  Progress progress() const;
  void begin(std::span<Worker> members, std::span<const Gradient* const> parts);
  void release(Worker& worker, Waiters& waiters);
  /// Those who keep a waiter from going on.
  std::vector<int> awaited(Position position, const Waiter& waiter) const;

  const std::string key_;
  Shard shard_;
  const Team& team_;
  Rule rule_;
  std::vector<Worker> workers_;
  Sequencer sequencer_;
};

}  // namespace thinwire::kv
