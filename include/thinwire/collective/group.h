#pragma once

// Process groups, with their collectives and point-to-point operations.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/collective/layout.h"
#include "thinwire/core/future.h"
#include "thinwire/core/tensor.h"
#include "thinwire/transport/transport.h"

namespace thinwire {

/// How a reduction combines the ranks' values.
enum class ReduceOp : std::uint8_t { kSum, kMean, kMin, kMax };

/// Lengths along the first dimension.
using Sizes = std::vector<std::size_t>;

/// `count` consecutive values of a flattened tensor, from index `first` on.
struct Range {
  std::size_t first = 0;
  std::size_t count = 0;
};

/// Returns which of a tensor's `count` values `reduce_scatter` leaves on `rank`, in a group of
/// `size`. Each rank gets `count / size` values, rounded up, so the last ranks may get fewer or
/// none.
Range scattered_range(std::size_t count, int rank, int size);

/// A tensor, with the options for sending it in one operation.
struct Part {
  TensorView x;  ///< The input.
  Policy codec;  ///< A codec, or a policy that picks one. By default, nothing is compressed.
  /// Names the tensor's codec state. A codec with error feedback needs a key, and so does
  /// "lowrank".
  std::string key;
  /// Where the result goes. By default, the result overwrites `x`. Reduce-scatter, all-gather and
  /// all-to-all need an `out`.
  std::optional<TensorView> out;
  /// What the tensor holds, for policies that choose a codec by role.
  Role role = Role::kUnspecified;
};

/// Options of `all_reduce` and `reduce_scatter`.
struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  /// The codec for the reduced result of an all-reduce. By default, each part's own codec.
  std::optional<Policy> reply_codec;
  /// The codec between the ranks of one host, if the layout has two levels. The parts' own codecs
  /// then apply between hosts.
  Policy local_codec;
  /// The factor by which the values are scaled, as in mixed-precision training. Residuals are
  /// rescaled when the factor changes.
  float loss_scale = 1;
  /// Where codec state is kept. By default, in the group's own streams.
  std::optional<Streams> streams;
};

/// Options of `send`. Both mean the same as in `ReduceOptions`.
struct SendOptions {
  float loss_scale = 1;
  std::optional<Streams> streams;
};

/// Options for creating a group.
struct GroupOptions {
  /// The upper limit of every timeout.
  static constexpr Duration kLongestTimeout = std::chrono::years(10);

  /// How long an operation may go without progress, or wait for a silent peer.
  Duration timeout = std::chrono::seconds(1800);
  /// If set, a peer that is silent for this long counts as lost. By default, a silent peer is
  /// reported after 10 s, and lost at `timeout`. A busy peer is never silent, because its
  /// background thread sends the heartbeats.
  std::optional<Duration> heartbeat_timeout;
  /// Seeds the random numbers of codecs.
  std::uint64_t seed = 0;
  /// The size of a message in bytes, which also bounds the memory in use. It never changes a
  /// result. The default depends on the engine.
  std::optional<std::size_t> chunk_bytes;
  /// Treats each run of this many consecutive ranks as one host, whatever hosts they are really on.
  std::optional<int> ranks_per_host;
  /// The engine that `init` uses. `connect` lists the choices.
  std::string engine = "auto";
  /// The shared secret that `init` uses, as in `Rendezvous`.
  std::optional<std::string> secret;

  /// Throws `std::invalid_argument` for a value out of range.
  void check() const;
};

/// One rank's counters since the group was created.
struct GroupStats {
  std::uint64_t operations = 0;  ///< The number of completed operations.
  /// Bytes by peer rank, including framing and heartbeats.
  std::vector<std::uint64_t> bytes_sent_to;
  std::vector<std::uint64_t> bytes_received_from;
};

/// A fixed set of ranks, which all start the same collectives in the same order.
///
/// Operations overlap. Collectives end in the order in which they started, and so do the sends to
/// one rank and the receives from one rank. The caller must leave each tensor alone until its
/// operation ends. After one operation fails, every later operation fails with the same error.
///
/// An operation on GPU tensors begins once their CUDA streams have finished the work queued before
/// the call. When the operation ends, its results are ready for any stream.
///
/// Each `_async` operation returns a future that completes when the operation has ended on this
/// rank. It throws `std::invalid_argument`, before anything is sent, for an invalid argument or a
/// closed group. Waiting for the future throws:
/// - `MismatchError` if the ranks' calls differ;
/// - `PeerLostError` if a rank that the operation needs has gone;
/// - `TimeoutError` if nothing has progressed for `GroupOptions::timeout`;
/// - `DecodeError` if a peer's message is malformed;
/// - `Error` if this rank has aborted the group.
///
/// In a process forked from the group's own, operations throw `Error`.
class Group {
 public:
  /// Creates a group over a connected endpoint. Most programs call `init` instead.
  /// @throws std::invalid_argument if an option is out of range.
  explicit Group(Endpoint endpoint, const GroupOptions& options = {});
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  /// Closes the group. Operations that are still running fail, because their tensors may be about
  /// to be destroyed too.
  ~Group();

  int rank() const;
  int size() const;
  /// Returns which ranks share a host.
  const Layout& layout() const;
  const GroupOptions& options() const;
  /// Returns the name of the engine that carries the data: "tcp", "shm", "mpi", "torch" or
  /// "memory".
  const std::string& engine() const;
  /// Returns this rank's counters, also after the group has closed.
  GroupStats stats() const;
  /// Returns the group's codec state, such as residuals, for saving and loading.
  Streams& streams();

  /// Reduces each part over all ranks, in one operation. Every rank gets the result, in the part's
  /// `out` or else in its `x`.
  Future all_reduce_async(std::vector<Part> parts, const ReduceOptions& options = {});
  /// Like `all_reduce_async`, but each part's `out` gets only this rank's `scattered_range` of the
  /// result. `options.reply_codec` must not be set.
  Future reduce_scatter_async(std::vector<Part> parts, const ReduceOptions& options = {});
  /// Copies the tensor of rank `src` to every rank. Under a lossy codec, `src` too ends with the
  /// decoded values.
  Future broadcast_async(Part part, int src = 0);
  /// Concatenates all ranks' tensors, in rank order.
  /// @param parts The tensors. Each part's `out` gets the result.
  /// @param sizes Every rank's first dimension, if these differ.
  /// @param streams Where codec state is kept. By default, in the group's own streams.
  Future all_gather_async(std::vector<Part> parts, const Sizes& sizes = {},
                          const std::optional<Streams>& streams = {});
  /// Splits `x` along its first dimension into one piece for each rank, and fills `out` with the
  /// pieces that the ranks have for this rank, in rank order.
  /// @param part The input and the output, which must not overlap.
  /// @param sizes Empty for equal pieces. Otherwise rank i has `sizes[i * size() + j]` rows for
  ///   rank j, and the codec must not use error feedback.
  Future all_to_all_async(Part part, const Sizes& sizes = {});
  /// Ends once every rank has called it.
  Future barrier_async();
  /// Sends the part's `x` to another rank, `dst`. A send ends once its bytes have left this
  /// process. For a large tensor, that means that `dst` is receiving.
  Future send_async(Part part, int dst, const SendOptions& options = {});
  /// Receives the next tensor from another rank, `src`, into `out`. The tensor must have the dtype
  /// and shape of `out`, and the same key if `key` is not empty. The sender picks the codec.
  Future recv_async(TensorView out, int src, std::string key = "");

  /// The blocking forms. Each starts its `_async` operation, waits, and throws that operation's
  /// errors.
  void all_reduce(Part part, const ReduceOptions& options = {}) {
    wait(all_reduce_async({std::move(part)}, options));
  }
  void reduce_scatter(std::vector<Part> parts, const ReduceOptions& options = {}) {
    wait(reduce_scatter_async(std::move(parts), options));
  }
  void broadcast(Part part, int src = 0) { wait(broadcast_async(std::move(part), src)); }
  void all_gather(Part part, const Sizes& sizes = {}) {
    wait(all_gather_async({std::move(part)}, sizes));
  }
  void all_to_all(Part part, const Sizes& sizes = {}) {
    wait(all_to_all_async(std::move(part), sizes));
  }
  void barrier() { wait(barrier_async()); }
  void send(Part part, int dst, const SendOptions& options = {}) {
    wait(send_async(std::move(part), dst, options));
  }
  void recv(TensorView out, int src, std::string key = "") {
    wait(recv_async(std::move(out), src, std::move(key)));
  }

  /// A collective that splits the group, like `MPI_Comm_split`. A new group shares this group's
  /// connections and thread, and is otherwise independent. Split only one group at a time.
  /// @param color Ranks that pass the same color form a group.
  /// @param key Orders the ranks of a new group. Ties go by the rank in this group.
  /// @param waiter Replaces `wait`, for a caller that has to do something while waiting.
  /// @return This rank's new group, or nothing if it passed no color.
  /// @throws The errors of any collective, and what `waiter` throws. A failed wait aborts this
  ///   group.
  std::optional<Group> split(std::optional<std::int64_t> color, std::int64_t key = 0,
                             const std::function<void(const Future&)>& waiter = {});

  /// Blocks until `future` completes, and throws its error. Unlike `future.wait()`, this also
  /// drives a simulated event loop.
  void wait(const Future& future) const;
  /// Like `future.wait_for(limit)`, which returns whether the future has completed. Throws `Error`
  /// in a forked child, where no future would ever complete.
  bool wait_for(const Future& future, Duration limit) const;

  /// Declares that this rank will start no more operations, though it stays to serve its windows
  /// and stores. A peer that then needs this rank in an operation gets an error, instead of waiting
  /// for its timeout.
  void retire();
  /// Lets running operations finish, then leaves the group once the peers have received all that
  /// was sent to them.
  void close();
  /// Starts closing, for a caller that cannot block.
  /// @param drain Whether to wait for running operations. If false, they fail.
  /// @return A future that completes once all connections have closed. `close()` then only frees
  ///   the resources.
  Future close_async(bool drain = true);
  /// Fails running operations and leaves the group, with `why` as the reason that the peers get.
  /// When this returns, no tensor is in use any more.
  void abort(const std::string& why);

  /// Internal: the state on which gossip, windows and stores are built.
  struct State;
  const std::shared_ptr<State>& state() const { return state_; }

 private:
  explicit Group(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

/// Joins the job that the environment variables describe, and returns the group of all its ranks.
/// Outside a job, the group has size 1.
/// @throws std::invalid_argument if an option is out of range, and the errors of `connect`.
Group init(const GroupOptions& options = {});

/// Returns all `size` ranks of a group that runs inside this process, for tests.
/// @throws std::invalid_argument if an option is out of range.
std::vector<Group> local_groups(int size, const GroupOptions& options = {});

}  // namespace thinwire
