#pragma once

// The store's wire protocol. A request's header holds an `Opcode`, a key, and then the fields that
// the opcode lists. Its payload holds tensor data.

#include "collective/rpc_payloads.h"
#include "core/serialize.h"
#include "store/placement.h"
#include "store/update_rule.h"
#include "transport/rpc_service.h"

namespace thinwire {
/// Lists an optimizer's fields for serialization.
inline auto fields(Optimizer& optimizer) { return std::tie(optimizer.name, optimizer.settings); }
}  // namespace thinwire

namespace thinwire::kv {

using Message = RpcService::Message;

/// The type of a request. Each comment gives the request's purpose, and then its fields.
enum class Opcode : std::uint8_t {
  kHello,  ///< Configures the server: `StoreConfig`.
  /// Enters the barrier whose id stands in place of the key: a description of the call, and
  /// `BarrierNeeds`. Every worker receives worker 0's payload.
  kBarrier,
  /// Creates a shard: the key's `Partitioning`, the shard's sections, and the ranks of all the
  /// key's servers.
  kDeclare,
  kFill,  ///< Draws normal values: a range of pieces, a seed and a standard deviation.
  /// Overwrites a piece: its index, `StateInfo` and `WriteHeader`. The payload holds its arrays.
  kWrite,
  /// Takes a snapshot: its number among this worker's snapshots, and `Contents`. The response is
  /// `Progress`.
  kSnapshot,
  /// Reads a snapshot: its number, and a piece. The response is `StateInfo` and the arrays.
  kRead,
  /// Frees a snapshot: the fields of `kSnapshot`. Reading its last piece also frees it.
  kDropSnapshot,
  /// Sets optimizers: whether only the named settings change, `Optimizers` and `LogicalTime`. A
  /// request with no optimizers returns all of the server's.
  kSetOptimizer,
  kPush,      ///< Carries a gradient, or one piece of it: `PushHeader`.
  kPull,      ///< Asks for a piece or for rows: `PullHeader`, and the name of a codec.
  kProgress,  ///< Resets the server's timeout: the worker is pushing, perhaps to other servers.
  kLeave,     ///< Says that the worker has closed the store.
  kSequence,  ///< Orders operations among a key's servers: `Sequencer::Notice`.
};

/// The store's options, as a server learns them from the first worker that connects.
struct StoreConfig {
  std::int64_t workers;
  std::int64_t synchronous;  ///< 1 in sync mode, and 0 in async mode.
  std::uint64_t staleness;   ///< In pushes. The largest value means no bound.
  Duration timeout;
};

/// What a barrier needs in order to succeed, even in async mode: nothing, worker 0, or both worker
/// 0 and this server's shard of the key.
enum class BarrierNeeds : std::uint8_t { kNothing, kWorker0, kKey };

/// Which of a key's arrays are read or written. A patch is a value whose NaNs are not written.
enum class Contents : std::uint64_t { kAll, kValue, kState, kPatch };

/// Describes the optimizer state that follows a piece's values, in a message or a checkpoint.
struct StateInfo {
  /// The indices of the arrays that `contents` selects. The values are array 0.
  Range arrays(Contents contents) const {
    if (contents == Contents::kValue || contents == Contents::kPatch) return {0, 1};
    return contents == Contents::kState ? Range{1, state_count} : Range{0, state_count + 1};
  }
  /// Whether the fields are valid, and the payload has the size of the selected arrays.
  bool fits(std::size_t array_size, std::size_t payload_size, Contents contents) const {
    return kind <= static_cast<std::uint64_t>(OptimizerKind::kAdagrad) &&
           state_count <= kMaxStateArrays && payload_size == arrays(contents).count * array_size;
  }

  std::uint64_t kind = 0;         ///< An `OptimizerKind`.
  std::uint64_t state_count = 0;  ///< The number of state arrays.
  std::uint64_t steps = 0;        ///< The number of updates by this kind of optimizer.
};

/// The size in bytes of one array of a piece, in the dtype that its server stores.
std::size_t array_size(const Partitioning& layout, std::size_t piece);

/// How far a worker has come in its script. Equal calls of different workers count as the same call
/// only if their logical times are equal too.
struct LogicalTime {
  std::uint64_t barriers = 0;
  std::uint64_t pushes = 0;  ///< Since the last barrier.
};

/// The fields of a `kWrite` request.
struct WriteHeader {
  Contents contents = Contents::kAll;
  /// A hash of the written data. With `time`, it identifies a write that several workers repeat.
  /// Writes of `Contents::kAll`, which only worker 0 makes, use neither.
  std::uint64_t digest = 0;
  LogicalTime time;
};

/// How many whole pushes a shard has applied, and how many pieces of unfinished pushes.
struct Progress {
  std::uint64_t pushes = 0;
  std::uint64_t pieces = 0;
};

/// What a push message carries.
enum class GradientForm : std::uint64_t {
  kPiece,       ///< One piece of a dense gradient.
  kRows,        ///< A sparse gradient: the row numbers, and then the rows' values.
  kNoRows,      ///< A sparse gradient that has no rows for any server.
  kNoGradient,  ///< The worker has no gradient at all.
  kNonFinite,   ///< The gradient was not finite, or too large to add up.
};

/// The fields of a `kPush` request.
struct PushHeader {
  static constexpr std::uint64_t kEncoded = ~std::uint64_t{0};

  std::uint64_t number;  ///< The index of the push among this worker's pushes of the key.
  GradientForm form;
  std::uint64_t piece = 0;
  std::uint64_t raw_dtype = kEncoded;  ///< The dtype of a raw payload, or `kEncoded`.
  std::uint64_t needs_optimizer = 0;   ///< 1 if the push must fail on a key with no optimizer.
};

/// The outcome of a push, which is the response to its last message.
enum class PushStatus : std::uint8_t { kApplied, kSkipped, kNoOptimizer, kNoGradient };

/// The fields of a `kPull` request.
struct PullHeader {
  static constexpr std::uint64_t kRows = ~std::uint64_t{0};
  static constexpr std::uint64_t kInSync = ~std::uint64_t{0};

  std::uint64_t pushes_before;  ///< The response must reflect this many of the worker's pushes.
  std::uint64_t piece;          ///< Or `kRows`, in which case the payload holds row numbers.
  std::int64_t priority;        ///< The priority of the response.
  /// `kInSync` if the server's delta encoder matches the worker's decoder. Otherwise the payload
  /// holds the decoder's reference, which is the sum of this many deltas.
  std::uint64_t delta_count = kInSync;
  std::uint64_t seed = 0;
};

/// The optimizer of each key. The empty key holds the default for all other keys.
using Optimizers = std::map<std::string, Optimizer>;

ByteWriter& put_partitioning(ByteWriter& writer, const Partitioning& layout);
Partitioning get_partitioning(ByteReader& reader);

/// Whether values travel as raw bytes, as under the codec "none". That saves passes over the values
/// at both ends.
inline bool is_raw(const Codec& codec) { return codec.exact() && !codec.packed(); }
/// Returns a payload of `prefix` and then the raw values, from a contiguous array on any device.
Buffer raw_payload(const TensorView& values, std::span<const std::byte> prefix = {});
/// Views a raw payload as a tensor. Throws `DecodeError` unless the size matches exactly.
TensorView raw_view(std::span<const std::byte> bytes, DType dtype, const Shape& shape);

/// Copies bytes into a new payload.
Buffer make_payload(std::span<const std::byte> bytes);

/// Some rows of a value. `values` is a contiguous array on the host.
struct Rows {
  std::span<const std::int64_t> numbers;
  TensorView values;
};

/// Encodes the rows that lie in one shard's `sections`. The rows travel in groups, each of a row
/// count, a size and an encoded tensor. A lossy codec has one group for each section. `decoded`, if
/// given, receives the values as the other end will decode them.
void put_rows(ByteWriter& writer, const Partitioning& layout, Range sections, const Rows& rows,
              const Codec& codec, std::uint64_t seed, const TensorView* decoded = nullptr);
/// Decodes what `put_rows` wrote into `out`, a contiguous array of `count` rows.
void get_rows(ByteReader& reader, const Partitioning& layout, const TensorView& out,
              std::size_t count);
/// Throws `DecodeError` unless the row numbers ascend and lie in `range`.
std::vector<std::int64_t> get_row_numbers(ByteReader& reader, Range range);
void put_row_numbers(ByteWriter& writer, std::span<const std::int64_t> numbers);

}  // namespace thinwire::kv
