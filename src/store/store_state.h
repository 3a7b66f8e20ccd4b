#pragma once

// The callers' side of a store.

#include <deque>

#include "codec/delta.h"
#include "collective/group_state.h"
#include "store/client.h"
#include "store/row_residual.h"

namespace thinwire::kv {

/// A worker's end of its lossy pulls of a value, by piece. It belongs to the event loop.
using Copies = std::map<std::size_t, DeltaCoder>;

/// What a worker knows of a key.
struct Entry {
  Entry(const std::string& key, Cuts cuts, const StoreOptions& options, std::uint64_t seed,
        int rank);

  /// Takes back what the last push did to codec state, if that is known to have come to nothing.
  void settle();
  /// The push that one with this step would repeat, if any.
  std::optional<Push> repeated_push(std::optional<std::int64_t> step) const;
  /// The push that the next must wait for, if any.
  std::optional<Future> blocking_push(bool has_feedback);
  /// Drops the calls that have ended from `running`, and returns whether none is left.
  bool idle();
  /// Leaves those that have failed out of `row_calls`, and returns it.
  std::uint64_t settled_row_calls();
  void count_row_call(const Future& future);
  /// No higher than that of a call that it must not overtake.
  int priority_for(int wanted);
  void check_rows(std::span<const std::int64_t> rows) const;
  void check_like(const TensorView& x, const Shape& shape) const;
  Shape shape_of_rows(std::size_t count) const;

  std::string key;
  Cuts cuts;
  std::vector<Share> shares;
  std::optional<Future> made;  ///< Its init.
  std::uint64_t pushes = 0;
  std::deque<Future> pushes_in_flight;
  std::optional<std::pair<std::int64_t, Push>> last_step;
  std::vector<std::pair<Future, int>> running;  ///< With their priorities.

  std::uint64_t seed;
  Streams streams;              ///< One for each piece.
  bool large_residual = false;  ///< Whether those may hold one that can make a push overflow.
  RowResidual residual;
  std::uint64_t row_calls = 0;  ///< Under a lossy codec.
  std::vector<Future> unsettled_row_calls;
  std::optional<Push> last_push;
  std::function<void()> undo;

  std::shared_ptr<Copies> copies = std::make_shared<Copies>();
  /// The last pull of differences. Unless it went well, the servers' copies may not be the
  /// worker's.
  std::optional<Future> last_difference;
};

bool has_failed(const Future& future);
/// Runs the policy, which is the caller's code: so not under any lock.
Codec choose(const Policy& policy, const StoreKey& key, TensorInfo info, Role role);
/// Throws now what the codec would throw in the middle of a call.
void check_codec(const Codec& codec, const Cuts& cuts);

/// Hands one call's requests to the event loop.
class Call {
 public:
  Call(std::shared_ptr<Group::State> group, std::shared_ptr<Client> client, Client::Number number,
       Errand errand);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const Future& future() const { return future_; }
  void send(Request request) const;
  /// Runs a task on the loop, after what has been sent.
  void post(std::function<void(Client&, Client::Number)> task) const;

 private:
  std::shared_ptr<Group::State> group_;
  std::shared_ptr<Client> client_;
  Client::Number number_;
  Future future_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace thinwire::kv

namespace thinwire {

/// All but the constants are under `mutex`, which is taken before the group's.
struct ParameterStore::State {
  State(const Group& group, StoreOptions given);

  /// Throws if the store is closed.
  std::unique_lock<std::mutex> lock();
  template <class Work>
  auto locked(Work work) {
    const auto held = lock();
    return work();
  }
  /// A write after another number of pushes is a new one, so that no load is lost.
  kv::Epoch write_epoch() const;
  /// For an optimizer call. Async workers that run one schedule may take uneven numbers of steps,
  /// so there it says only whether this worker has pushed since the last barrier.
  kv::Epoch epoch() const;
  /// The number of pushes whose sum is one update.
  int summands() const { return options.mode == StoreMode::kSync ? *options.workers : 1; }
  kv::Call begin(std::string_view name, const std::string& key, kv::Errand errand = {});
  kv::Entry& entry(const StoreKey& key);
  /// Worker 0 also declares it to the servers. If the call fails, the entry goes again.
  kv::Entry& add_entry(const std::string& key, const kv::Cuts& cuts, const kv::Call& call);
  /// A meeting on the first server, as a call of its own. `heard` gets worker 0's body.
  Future meet(const std::string& title, const Buffer& body = {},
              std::shared_ptr<Buffer> heard = nullptr);
  /// `fill` sends worker 0's values.
  Future init(const StoreKey& key, const kv::Cuts& cuts, const std::string& how,
              const std::function<void(const kv::Entry&, const kv::Call&)>& fill);
  Future optimize(const kv::Optimizers& given, bool changes,
                  std::shared_ptr<kv::Optimizers> in_force = nullptr);
  /// `make` hands each message, with its server, to the function that it is given.
  Push push(kv::Entry& entry, const KeyOptions& given,
            const std::function<void(const std::function<void(int, kv::PushTag, Buffer)>&)>& make);

  // These block, and so are called without the lock. `finish` waits for a future.

  using PieceSink =
      std::function<void(const kv::Cuts&, std::size_t piece, const kv::Saved&, const Buffer&)>;
  using PieceSource =
      std::function<std::pair<kv::Saved, Buffer>(const kv::Cuts&, std::size_t piece)>;

  Waiter or_wait(const Waiter& waiter) const;
  /// Takes the lock once the key has room for another push, or at once for a repeated step.
  std::unique_lock<std::mutex> lock_for_push(const StoreKey& key, std::optional<std::int64_t> step,
                                             bool has_feedback, const Waiter& waiter);
  /// Takes a snapshot of the keys, and hands its pieces to `take` in order.
  void read(const std::vector<std::string>& keys, kv::Contents contents, const Waiter& finish,
            const PieceSink& take);
  /// Asks `make` for the keys' pieces in order, and writes them.
  void write(const std::vector<std::string>& keys, const kv::WriteTag& tag, const Waiter& finish,
             const PieceSource& make);
  /// Outputs for which the servers have no array are zeroed.
  kv::Saved read_into(const StoreKey& key, kv::Contents contents,
                      const std::vector<TensorView>& outs, const Waiter& waiter);
  void write_from(const StoreKey& key, kv::Contents contents, const kv::Saved& saved,
                  const std::vector<TensorView>& arrays, const Waiter& waiter);

  const std::shared_ptr<Group::State> group;
  const int rank;
  const StoreOptions options;
  std::shared_ptr<kv::Client> client;
  std::optional<Future> ready;

  std::mutex mutex;
  std::map<std::string, kv::Entry> entries;
  std::vector<std::string> unsure;  ///< The keys whose init may yet fail.
  kv::Client::Number calls = 0;
  std::uint64_t pushes = 0;
  std::uint64_t snapshots = 0;
  /// Those that have succeeded. The event loop counts them.
  struct Barriers {
    std::atomic<std::uint64_t> count;
    std::atomic<std::uint64_t> pushes_before_last;
  };
  const std::shared_ptr<Barriers> barriers = std::make_shared<Barriers>();
  bool closed = false;
};

}  // namespace thinwire
