#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/future.h"
#include "thinwire/core/tensor.h"
#include "thinwire/transport/transport.h"

namespace thinwire {

enum class ReduceOp : std::uint8_t { kSum, kMean };

/// A tensor, and how a collective is to treat it.
struct Part {
  TensorView x;
  Policy codec;
  /// Names the tensor's codec state. A codec with feedback needs one.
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
  /// The factor by which the values are scaled. Residuals follow its changes.
  float loss_scale = 1;
  /// Where codec state is kept. By default, in the group's own streams.
  std::optional<Streams> streams;
};

struct GroupOptions {
  static constexpr Duration kLongestTimeout = std::chrono::years(10);

  /// How long an operation may go without progress, while all its peers are alive.
  Duration timeout = std::chrono::seconds(1800);
  /// How long a peer may be silent. A thread of its own answers for it, however busy it is.
  Duration heartbeat_timeout = std::chrono::seconds(10);
  std::uint64_t seed = 0;
  /// The size of a message, which also bounds the memory in use. It never changes a result.
  std::size_t chunk_bytes = std::size_t{64} << 10;

  /// Throws `std::invalid_argument` for a value out of range.
  void check() const;
};

struct GroupStats {
  std::uint64_t operations = 0;  ///< Completed ones.
  /// For each peer, with framing and heartbeats.
  std::vector<std::uint64_t> bytes_sent;
  std::vector<std::uint64_t> bytes_received;
};

/// A fixed set of ranks, which all start the same collectives in the same order.
///
/// Operations overlap, and end in the order in which they started. Each tensor belongs to its
/// operation until that ends. After one operation fails, every later one fails the same way.
class Group {
 public:
  explicit Group(Endpoint endpoint, const GroupOptions& options = {});
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  /// Closes, but fails the operations that are still running: their tensors may be going too.
  ~Group();

  int rank() const;
  int size() const;
  GroupStats stats() const;
  Streams& streams();

  /// Reduces each part over all ranks, in one exchange.
  Future all_reduce_async(std::vector<Part> parts, const ReduceOptions& options = {});
  Future broadcast_async(Part part, int src = 0);
  /// `part.out` is required, and gets each rank's values in turn.
  Future all_gather_async(Part part);
  Future barrier_async();

  void all_reduce(Part part, const ReduceOptions& options = {}) {
    wait(all_reduce_async({std::move(part)}, options));
  }
  void broadcast(Part part, int src = 0) { wait(broadcast_async(std::move(part), src)); }
  void all_gather(Part part) { wait(all_gather_async(std::move(part))); }
  void barrier() { wait(barrier_async()); }

  /// As `future.wait()`, and also runs a simulated loop.
  void wait(const Future& future) const;
  /// As `future.wait_for(limit)`, but throws in a forked child, where no future would ever end.
  bool wait_for(const Future& future, Duration limit) const;

  /// Lets running operations finish, then leaves once the peers have all that was sent to them.
  void close();
  /// The same, for a caller that cannot block. `close()` then only frees the resources. Unless told
  /// to `drain` them, it fails running operations instead of waiting.
  Future close_async(bool drain = true);
  /// Fails running operations and leaves, telling the peers `why`. When it returns, no tensor is in
  /// use any more.
  void abort(const std::string& why);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Joins the job that the environment describes, over TCP. Alone, the size is 1.
Group init(const GroupOptions& options = {});

/// All ranks of a group inside this process, for tests.
std::vector<Group> local_groups(int size, const GroupOptions& options = {});

}  // namespace thinwire
