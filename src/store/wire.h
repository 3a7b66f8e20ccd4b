#pragma once

// What workers ask of servers. A head is a verb, a key and then what is listed here.

#include "collective/bodies.h"
#include "core/serialize.h"
#include "store/placement.h"
#include "store/rule.h"
#include "transport/rpc_service.h"

namespace thinwire {
inline auto fields(Optimizer& it) { return std::tie(it.name, it.settings); }
}  // namespace thinwire

namespace thinwire::kv {

using Message = RpcService::Message;

enum class Verb : std::uint8_t {
  kHello,         ///< `Terms`
  kMeet,          ///< A title, and a `Need`. All get worker 0's body.
  kDeclare,       ///< The cuts, the server's sections, and the ranks of all the key's servers.
  kFill,          ///< A range of pieces, a seed and a deviation.
  kWrite,         ///< A piece, `Saved` and `WriteTag`. The body has its arrays.
  kSnapshot,      ///< Its number among this worker's, and `Contents`. The answer is `Progress`.
  kRead,          ///< A snapshot's number, and a piece. The answer is `Saved`, and the arrays.
  kDropSnapshot,  ///< As `kSnapshot`. Reading a snapshot's last piece also drops it.
  kOptimize,      ///< Whether it is a change, `Optimizers` and `Epoch`. Given none, it returns all.
  kPush,          ///< `PushTag`
  kPull,          ///< `PullTag`, and a codec.
  kProgress,      ///< The worker is pushing, if only to other servers.
  kLeave,
  kSequence,  ///< From another server: `Sequencer::Notice`.
};

struct Terms {
  std::int64_t workers;
  std::int64_t synchronous;
  std::uint64_t staleness;
  Duration timeout;
};

/// What a meeting cannot do without.
enum class Need : std::uint8_t { kNothing, kFirstWorker, kKey };

/// Which of a key's arrays are read or written. A patch is a value whose NaNs are not written.
enum class Contents : std::uint64_t { kAll, kValue, kState, kPatch };

/// What goes with a piece's values, and the arrays of state that follow them.
struct Saved {
  /// The values are array 0.
  Range arrays(Contents contents) const {
    if (contents == Contents::kValue || contents == Contents::kPatch) return {0, 1};
    return contents == Contents::kState ? Range{1, states} : Range{0, states + 1};
  }
  bool fits(std::size_t array_size, std::size_t body_size, Contents contents) const {
    return kind <= static_cast<std::uint64_t>(Kind::kAdagrad) && states <= kMostStates &&
           body_size == arrays(contents).count * array_size;
  }

  std::uint64_t kind = 0;
  std::uint64_t states = 0;
  std::uint64_t steps = 0;
};

/// In bytes, of one array of a piece as its server keeps it.
std::size_t array_size(const Cuts& cuts, std::size_t piece);

/// Where a worker is in its script. Equal calls of different workers are the same call only if
/// their epochs are equal too.
struct Epoch {
  std::uint64_t barriers = 0;
  std::uint64_t pushes = 0;  ///< Since the last barrier.
};

struct WriteTag {
  Contents contents = Contents::kAll;
  /// Unless it has all contents, any worker may write a key. These two identify its call.
  std::uint64_t digest = 0;
  Epoch epoch;
};

/// How many whole pushes a shard has applied, and how many pieces of unfinished ones.
struct Progress {
  std::uint64_t pushes = 0;
  std::uint64_t pieces = 0;
};

enum class Form : std::uint64_t {
  kPiece,   ///< The body is its values.
  kRows,    ///< It is their numbers, and then their values.
  kNoRows,  ///< There are none for any server.
  kAbsent,  ///< The worker has no gradient at all.
  kSpoilt,  ///< The gradient was not finite, or too large to add up.
};

struct PushTag {
  static constexpr std::uint64_t kEncoded = ~std::uint64_t{0};

  std::uint64_t number;  ///< Among this worker's pushes of the key.
  Form form;
  std::uint64_t piece = 0;
  std::uint64_t plain = kEncoded;  ///< Or the dtype of values that travel as they are.
  std::uint64_t needs_optimizer = 0;
};

/// The answer to a push's last message.
enum class Verdict : std::uint8_t { kApplied, kSkipped, kNoOptimizer, kNoGradient };

struct PullTag {
  static constexpr std::uint64_t kRows = ~std::uint64_t{0};
  static constexpr std::uint64_t kInStep = ~std::uint64_t{0};

  std::uint64_t after;  ///< So many of this worker's pushes.
  std::uint64_t piece;  ///< With `kRows`, the body has their numbers.
  std::int64_t priority;
  /// Otherwise the body has the worker's copy, which is made of so many differences.
  std::uint64_t copy = kInStep;
  std::uint64_t seed = 0;
};

/// By key. The empty one stands for all that have none of their own.
using Optimizers = std::map<std::string, Optimizer>;

ByteWriter& put_cuts(ByteWriter& writer, const Cuts& cuts);
Cuts get_cuts(ByteReader& reader);

/// Under "none", values travel bare, which saves passes over them at both ends.
inline bool is_plain(const Codec& codec) { return codec.exact() && !codec.packed(); }
/// A body of `front` and then the values, from a plain array anywhere.
Buffer plain_body(const TensorView& values, std::span<const std::byte> front = {});
/// Throws `DecodeError` unless the bytes are just so many values.
TensorView plain_view(std::span<const std::byte> bytes, DType dtype, const Shape& shape);

Buffer body_of(std::span<const std::byte> bytes);

/// Some rows of a value. `values` is a plain array on the host.
struct Rows {
  std::span<const std::int64_t> numbers;
  TensorView values;
};

/// Otherwise, rows of one share travel in groups: each a count, a size and an encoded tensor. A
/// lossy codec has a group for each section. `sent`, if given, gets the values as they will arrive.
void put_rows(ByteWriter& writer, const Cuts& cuts, Range sections, const Rows& rows,
              const Codec& codec, std::uint64_t seed, const TensorView* sent = nullptr);
/// Fills `out`, which is a plain array with `count` rows.
void get_rows(ByteReader& reader, const Cuts& cuts, const TensorView& out, std::size_t count);
/// Checks that they ascend, and lie in `range`.
std::vector<std::int64_t> get_row_numbers(ByteReader& reader, Range range);
void put_row_numbers(ByteWriter& writer, std::span<const std::int64_t> numbers);

}  // namespace thinwire::kv
