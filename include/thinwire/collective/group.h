#pragma once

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

enum class ReduceOp : std::uint8_t { kSum, kMean, kMin, kMax };

/// Lengths along the first axis.
using Sizes = std::vector<std::size_t>;

struct Range {
  std::size_t first = 0;
  std::size_t count = 0;
};

/// Which of a tensor's `count` values `reduce_scatter` leaves on `rank`: each gets `count / size`,
/// rounded up, while they last.
Range scattered_range(std::size_t count, int rank, int size);

/// A tensor, and how a collective is to treat it.
struct Part {
  TensorView x;
  Policy codec;
  /// Names the tensor's codec state. A codec with feedback needs one, and so does "lowrank".
  std::string key;
  /// Where the result goes. By default, over `x`.
  std::optional<TensorView> out;
  /// For policies to go by.
  Role role = Role::kUnspecified;
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  /// For the result's way back. By default, each part's own codec.
  std::optional<Policy> reply_codec;
  /// For the hop inside each host, where the layout has two levels. Parts' own codecs are then for
  /// the hop between hosts.
  Policy local_codec;
  /// The factor by which the values are scaled. Residuals follow its changes.
  float loss_scale = 1;
  /// Where codec state is kept. By default, in the group's own streams.
  std::optional<Streams> streams;
};

/// As in `ReduceOptions`.
struct SendOptions {
  float loss_scale = 1;
  std::optional<Streams> streams;
};

struct GroupOptions {
  static constexpr Duration kLongestTimeout = std::chrono::years(10);

  /// How long an operation may go without progress, or wait for a silent peer.
  Duration timeout = std::chrono::seconds(1800);
  /// If set, a peer that is silent for this long is lost. By default it is reported after 10 s, and
  /// lost at `timeout`, or after 20 s where an asynchronous store goes on without it. A busy peer
  /// is never silent: a thread of its own answers for it.
  std::optional<Duration> heartbeat_timeout;
  std::uint64_t seed = 0;
  /// The size of a message, which also bounds the memory in use. It never changes a result. By
  /// default, what suits the engine.
  std::optional<std::size_t> chunk_bytes;
  /// Takes each run of this many ranks for a host, whatever hosts they are really on.
  std::optional<int> ranks_per_host;
  /// For `init`. `connect` lists the choices.
  std::string engine = "auto";
  /// For `init`, as in `Rendezvous`.
  std::optional<std::string> secret;

  /// Throws `std::invalid_argument` for a value out of range.
  void check() const;
};

struct GroupStats {
  std::uint64_t operations = 0;  ///< Completed ones.
  /// For each peer, with framing and heartbeats.
  std::vector<std::uint64_t> bytes_sent_to;
  std::vector<std::uint64_t> bytes_received_from;
};

/// A fixed set of ranks, which all start the same collectives in the same order.
///
/// Operations overlap. Collectives end in the order in which they started, and so do the sends to
/// one rank and the receipts from one. Each tensor belongs to its
/// operation until that ends. After one operation fails, every later one fails the same way.
///
/// An operation on a device begins once its tensors' streams have done what was queued before it.
/// When it ends, its results are ready for any stream.
class Group {
 public:
  explicit Group(Endpoint endpoint, const GroupOptions& options = {});
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  /// Closes, but fails the operations that are still running: their tensors may be going too.
  ~Group();

  int rank() const;
  int size() const;
  const Layout& layout() const;
  const GroupOptions& options() const;
  /// What carries the data: "tcp", "shm", "mpi", "torch" or "memory".
  const std::string& engine() const;
  GroupStats stats() const;
  Streams& streams();

  /// Reduces each part over all ranks, in one exchange.
  Future all_reduce_async(std::vector<Part> parts, const ReduceOptions& options = {});
  /// The same, but each part's `out` gets only this rank's `scattered_range` of the result.
  Future reduce_scatter_async(std::vector<Part> parts, const ReduceOptions& options = {});
  Future broadcast_async(Part part, int src = 0);
  /// Each part's `out` gets every rank's values in turn. If their first axes differ, `sizes` has
  /// every rank's. `streams` is as in `ReduceOptions`.
  Future all_gather_async(std::vector<Part> parts, const Sizes& sizes = {},
                          const std::optional<Streams>& streams = {});
  /// Divides `x` along its first axis among the ranks, and fills `out` with what each has for this
  /// one. Unless the pieces are equal, rank i has `sizes[i * size() + j]` rows for rank j.
  Future all_to_all_async(Part part, const Sizes& sizes = {});
  Future barrier_async();
  /// A send ends once its bytes have left, which for a large one means that `dst` is receiving.
  Future send_async(Part part, int dst, const SendOptions& options = {});
  /// The next tensor from `src` must have the dtype and shape of `out`, and the key if one is
  /// given.
  Future recv_async(TensorView out, int src, std::string key = "");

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

  /// A collective that makes a group of the ranks that give the same `color`, in the order of `key`
  /// and then of their ranks here. One that gives none gets none. The new group shares this one's
  /// connections and thread, and is otherwise independent of it. Split one group at a time.
  ///
  /// `waiter` stands in for `wait`, for a caller that has to do something meanwhile.
  std::optional<Group> split(std::optional<std::int64_t> color, std::int64_t key = 0,
                             const std::function<void(const Future&)>& waiter = {});

  /// As `future.wait()`, and also runs a simulated loop.
  void wait(const Future& future) const;
  /// As `future.wait_for(limit)`, but throws in a forked child, where no future would ever end.
  bool wait_for(const Future& future, Duration limit) const;

  /// Says that this rank will start no more operations, though it stays to serve its windows and
  /// stores. A peer that then wants it in one gets an error, and need not wait for its timeout.
  void retire();
  /// Lets running operations finish, then leaves once the peers have all that was sent to them.
  void close();
  /// The same, for a caller that cannot block. `close()` then only frees the resources. Unless told
  /// to `drain` them, it fails running operations instead of waiting.
  Future close_async(bool drain = true);
  /// Fails running operations and leaves, telling the peers `why`. When it returns, no tensor is in
  /// use any more.
  void abort(const std::string& why);

  /// For the library's own patterns.
  struct State;
  const std::shared_ptr<State>& state() const { return state_; }

 private:
  explicit Group(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

/// Joins the job that the environment describes. Alone, the size is 1.
Group init(const GroupOptions& options = {});

/// All ranks of a group inside this process, for tests.
std::vector<Group> local_groups(int size, const GroupOptions& options = {});

}  // namespace thinwire
