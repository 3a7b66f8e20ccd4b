#pragma once

#include <deque>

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

/// The order of events on one shard: whose pushes make an update, and who waits for it. Updates go
/// piece by piece, so the first pieces flow back while the last are still on their way.
class Rounds {
 public:
  Rounds(std::string key, Shard shard, const Team& team)
      : key_(std::move(key)), shard_(std::move(shard)), team_(team), workers_(team.size()) {}

  Shard& shard() { return shard_; }
  void set_rule(const Rule& rule) { rule_ = rule; }

  /// A message that has come before is answered, and otherwise ignored.
  void push(int worker, const PushTag& tag, const Buffer& body, Service::Answer answer,
            Duration now);
  /// `respond` is called once the worker may see what it asks for.
  void pull(int worker, const PullTag& tag, std::function<Message()> respond,
            Service::Answer answer, Duration now);
  /// Answers all that can be answered, as after a worker has gone.
  void release();
  /// Fails those who have waited since before `deadline`. Their pushes still count.
  void expire(Duration deadline);

 private:
  /// So many whole pushes, and so many pieces of the next.
  using Position = std::pair<std::uint64_t, std::size_t>;

  struct Waiter {
    std::function<Message()> respond;
    Service::Answer answer;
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
  };

  Position after_piece(std::uint64_t push, std::size_t offset) const;
  void advance(std::span<Worker> members);
  void begin(std::span<Worker> members, std::span<const Gradient* const> parts);
  void release(Worker& worker, Waiters& waiters);
  /// Those who keep a waiter from going on.
  std::vector<int> awaited(Position position, const Waiter& waiter) const;

  const std::string key_;
  Shard shard_;
  const Team& team_;
  Rule rule_;
  std::vector<Worker> workers_;
};

}  // namespace thinwire::kv
