#pragma once

// The state of a worker's `ParameterStore`, which runs on the caller's threads. client.h has the
// part that runs on the event loop.

#include <deque>

#include "codec/delta.h"
#include "collective/group_state.h"
#include "store/client.h"
#include "store/row_residual.h"

namespace thinwire::kv {

/// The decoders of a worker's lossy pulls of one key, by piece. Only the event loop uses them.
using DeltaDecoders = std::map<std::size_t, DeltaCoder>;

/// A worker's state for one key.
struct KeyEntry {
  KeyEntry(const std::string& key, Partitioning layout, const StoreOptions& options,
           std::uint64_t seed, int rank);

  /// Rolls back the last push's changes to codec state, if that push was skipped or refused.
  void roll_back_if_dropped();
  /// The earlier push that a push with this step would repeat, if any.
  std::optional<Push> repeated_push(std::optional<std::int64_t> step) const;
  /// The push that the next push must wait for, if any.
  std::optional<Future> blocking_push(bool has_feedback);
  /// Removes finished calls from `calls_in_flight`, and returns whether none is left.
  bool idle();
  /// Subtracts the calls that have failed from `row_calls`, and returns the result.
  std::uint64_t row_call_count();
  void count_row_call(const Future& future);
  /// Caps `wanted` at the priority of the key's last call in flight, which must not be overtaken.
  int priority_for(int wanted);
  /// The checks throw `std::invalid_argument` if the rows or the tensor do not fit the key.
  void check_rows(std::span<const std::int64_t> rows) const;
  void check_tensor(const TensorView& x, const Shape& shape) const;
  Shape shape_of_rows(std::size_t count) const;

  std::string key;
  Partitioning layout;
  std::vector<ShardRange> shards;
  std::optional<Future> init_future;  ///< Ends with the key's init.
  std::uint64_t pushes = 0;           ///< This worker's pushes of the key so far.
  std::deque<Future> pushes_in_flight;
  /// The last push that had a step, and that step.
  std::optional<std::pair<std::int64_t, Push>> last_step;
  std::vector<std::pair<Future, int>> calls_in_flight;  ///< With their priorities.

  std::uint64_t seed;
  Streams streams;  ///< The codec state of dense pushes, with one stream for each piece.
  /// Whether `streams` may hold a residual that can make a push overflow.
  bool large_residual = false;
  RowResidual residual;  ///< The residual of sparse pushes.
  /// Counts the pushes and pulls of rows under a lossy codec. The count seeds the next such call.
  std::uint64_t row_calls = 0;
  std::vector<Future> row_calls_in_flight;
  std::optional<Push> last_push;
  std::function<void()> rollback;  ///< Restores the codec state from before `last_push`.

  std::shared_ptr<DeltaDecoders> delta_decoders = std::make_shared<DeltaDecoders>();
  /// The last lossy pull. If it is missing or has failed, the servers' encoders may not match
  /// `delta_decoders`.
  std::optional<Future> last_delta_pull;
};

/// Whether the future has ended with an error. Does not block.
bool has_failed(const Future& future);
/// Runs the policy. That is the user's code, so no lock may be held.
Codec choose_codec(const Policy& policy, const StoreKey& key, TensorInfo info, Role role);
/// Throws now if the codec would throw in the middle of a call.
void check_codec(const Codec& codec, const Partitioning& layout);

/// Hands one call's requests to the `Client` on the event loop. The destructor seals the call.
class Call {
 public:
  Call(std::shared_ptr<Group::State> group, std::shared_ptr<Client> client, Client::CallId id,
       RequestBatch batch);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const Future& future() const { return future_; }
  void send(Request request) const;
  /// Says that no more requests follow. With `error`, the call fails.
  void seal(const std::exception_ptr& error) const;
  /// Runs a task on the event loop, after the requests sent so far.
  void post(std::function<void(Client&, Client::CallId)> task) const;

 private:
  std::shared_ptr<Group::State> group_;
  std::shared_ptr<Client> client_;
  Client::CallId id_;
  Future future_;
  int exceptions_ = std::uncaught_exceptions();  ///< Lets the destructor detect stack unwinding.
};

/// Sends the messages of one push.
struct PushSender {
  /// `answered`, if given, is finished when the request has been answered or dropped.
  void operator()(int server, PushHeader header, Buffer payload,
                  const std::optional<Promise>& answered = std::nullopt) const;

  const Call& call;
  std::string key;
  std::uint64_t number;
  int priority;
  std::shared_ptr<std::atomic<bool>> skipped;
  std::shared_ptr<std::atomic<bool>> no_gradient;
};

}  // namespace thinwire::kv

namespace thinwire {

/// A worker's state for one store. `mutex` guards the members that change after construction, and
/// is taken before the group's mutex.
struct ParameterStore::State {
  State(const Group& group, StoreOptions given_options);

  /// Takes `mutex`, and removes the keys whose init has failed. Throws if the store is closed. It
  /// also calls `finish_push`, unless `beside_push` says that the caller sees no half-sent push.
  std::unique_lock<BlockingMutex> lock(bool beside_push = false);
  template <class Work>
  auto locked(Work work) {
    const auto guard = lock();
    return work();
  }
  /// The logical time of a write. A write after a different number of pushes counts as a new write,
  /// so that no load is lost.
  kv::LogicalTime write_time() const;
  /// The logical time of an optimizer call. Async workers that run one schedule may take uneven
  /// numbers of steps, so in async mode it says only whether this worker has pushed since the last
  /// barrier.
  kv::LogicalTime optimizer_time() const;
  /// The number of pushes whose sum is one update.
  int summands() const { return options.mode == StoreMode::kSync ? *options.workers : 1; }
  /// Starts a call. `name` and `key` label the call in traces.
  kv::Call begin_call(std::string_view name, const std::string& key, kv::RequestBatch batch = {});
  /// Throws if the key is unknown, or its init has not ended.
  kv::KeyEntry& entry(const StoreKey& key);
  /// Adds a key, which worker 0 also declares to its servers. If `call` fails, the key is removed.
  kv::KeyEntry& add_entry(const std::string& key, const kv::Partitioning& layout,
                          const kv::Call& call);
  /// Enters a barrier on the first server, as a call of its own. `worker0_payload`, if given,
  /// receives worker 0's payload.
  Future barrier(const std::string& description, const Buffer& payload = {},
                 std::shared_ptr<Buffer> worker0_payload = nullptr);
  /// Creates a key. `fill` runs on worker 0 only, and sends the initial values.
  Future init(const StoreKey& key, const kv::Partitioning& layout,
              const std::string& description_suffix,
              const std::function<void(const kv::KeyEntry&, const kv::Call&)>& fill);
  /// Sends optimizers to all servers. With `is_partial`, only the named settings change. With no
  /// `optimizers`, it fetches the servers' into `current_optimizers`.
  Future request_optimizers(const kv::Optimizers& optimizers, bool is_partial,
                            std::shared_ptr<kv::Optimizers> current_optimizers = nullptr);
  /// Starts a push, whose messages `produce` sends.
  Push push(kv::KeyEntry& entry, const KeyOptions& key_options,
            const std::function<void(const kv::PushSender&)>& produce);

  // The methods below block, and so are called without the lock. `wait_for` waits for a future.

  using PieceSink = std::function<void(const kv::Partitioning&, std::size_t piece,
                                       const kv::StateInfo&, const Buffer&)>;
  using PieceSource =
      std::function<std::pair<kv::StateInfo, Buffer>(const kv::Partitioning&, std::size_t piece)>;

  Waiter waiter_or_default(const Waiter& waiter) const;
  /// Takes the lock once the key has room for another push, or at once for a repeated step.
  std::unique_lock<BlockingMutex> lock_for_push(const StoreKey& key,
                                                std::optional<std::int64_t> step, bool has_feedback,
                                                const Waiter& waiter);
  /// Takes a snapshot of the keys, and passes its pieces to `sink` in order.
  void read(const std::vector<std::string>& keys, kv::Contents contents, const Waiter& wait_for,
            const PieceSink& sink);
  /// Asks `source` for the keys' pieces in order, and writes them to the servers.
  void write(const std::vector<std::string>& keys, const kv::WriteHeader& header,
             const Waiter& wait_for, const PieceSource& source);
  /// Reads a key's arrays. Outputs for which the servers have no array are zeroed.
  kv::StateInfo read_into(const StoreKey& key, kv::Contents contents,
                          const std::vector<TensorView>& outs, const Waiter& waiter);
  void write_from(const StoreKey& key, kv::Contents contents, const kv::StateInfo& state_info,
                  const std::vector<TensorView>& arrays, const Waiter& waiter);

  const std::shared_ptr<Group::State> group;
  const int rank;
  const StoreOptions options;
  std::shared_ptr<kv::Client> client;
  std::optional<Future> ready;

  BlockingMutex mutex;
  std::map<std::string, kv::KeyEntry> entries;
  std::vector<std::string> pending_inits;  ///< The keys whose init may yet fail.
  /// Set while a push waits without the lock. Sends the rest of that push at once, so that another
  /// thread, or a signal handler, finds it complete.
  std::function<void()> finish_push;
  bool in_before_waiting = false;  ///< Whether that push is in `KeyOptions::before_waiting`.
  kv::Client::CallId next_call_id = 0;
  std::uint64_t pushes = 0;     ///< This worker's pushes of all keys.
  std::uint64_t snapshots = 0;  ///< The snapshots that this worker has asked for.
  /// Counts the barriers that have succeeded. The event loop updates it.
  struct BarrierCounts {
    std::atomic<std::uint64_t> count;
    std::atomic<std::uint64_t> pushes_before_last;
  };
  const std::shared_ptr<BarrierCounts> barriers = std::make_shared<BarrierCounts>();
  bool closed = false;
};

}  // namespace thinwire
