#pragma once

// The options and the report of an averaging round in a swarm. The tensors are split into parts.
// Each part goes to one member of the group, its reducer, which replies with the weighted mean.

#include <optional>
#include <string>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/swarm/peer.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

/// What the reducer of a part sends back.
enum class ReplyMode : std::uint8_t {
  kMean,        ///< The mean. Every member gets the same bits.
  kDifference,  ///< The mean minus what the member sent, which loses less to a codec.
};

/// The options of `Swarm::average`.
struct RoundOptions {
  /// The upper limits of `group_size`, of the bytes in `note`, and of `part_bytes`.
  static constexpr std::size_t kMaxGroupSize = 1024;
  static constexpr std::size_t kMaxNote = 4096;
  static constexpr std::size_t kMaxPartBytes = std::size_t{4} << 20;

  /// Only peers with the same key form a group. The key also names the codec state, so a codec with
  /// error feedback needs a key.
  std::string key;
  /// This peer's weight in the mean. With 0, the peer gets the mean and does not affect it.
  double weight = 1;
  ReplyMode reply = ReplyMode::kMean;
  /// The codec for replies. The default is each tensor's own codec. A reply cannot have error
  /// feedback, so for "lowrank", and for feedback under 8 bits, the default is the unbiased
  /// "eden4".
  std::optional<Policy> reply_codec;
  /// The fraction of the way to the mean that the tensors move: above 0, and at most 1.
  double alpha = 1;

  /// A group starts once it has this many peers. By default it waits for every known peer.
  std::optional<std::size_t> group_size;
  /// The fewest peers that form a group once `matchmaking_time` has passed.
  std::size_t min_group_size = 2;
  /// The fewest peers that must both start and finish the round.
  std::size_t quorum = 1;
  /// How long to wait for more peers once `min_group_size` have arrived.
  Duration matchmaking_time = std::chrono::seconds(5);
  /// How long matchmaking may take, and how long the exchange may go without progress.
  Duration timeout = std::chrono::seconds(60);

  /// Tensors are sent in parts of about this many encoded bytes.
  std::size_t part_bytes = std::size_t{64} << 10;
  /// Bytes that the other members see in `RoundMember::note`.
  std::string note;
  /// The version of the caller's state. Only peers with the greatest known version average, and the
  /// others' reports say that they are `behind`.
  std::optional<Version> version;
  /// Whether to fill `RoundReport::replies`.
  bool keep_replies = false;

  /// Throws `std::invalid_argument` if an option is out of range.
  void check() const;
};

/// One member of a completed round.
struct RoundMember {
  std::string id;          ///< As in `Swarm::id`.
  double weight = 0;       ///< The member's weight in the mean.
  bool finite = true;      ///< If false, the member had non-finite values and was left out.
  bool auxiliary = false;  ///< Whether the member only reduced, and sent no tensors.
  std::size_t share = 0;   ///< How many values the member reduced.
  std::string note;        ///< The member's `RoundOptions::note`.
};

/// A part that this peer has encoded with its tensor's codec.
struct EncodedPart {
  std::size_t tensor = 0;     ///< The tensor's position in the call.
  std::size_t index = 0;      ///< The part's position in the tensor.
  std::size_t part_size = 0;  ///< The number of values in each part but the tensor's last.
};

/// The outcome of `Swarm::average`.
struct RoundReport {
  /// Whether another peer has a greater version, in which case there was no round.
  bool behind = false;
  std::uint64_t id = 0;  ///< The round's id, which is the same on all members.
  std::vector<RoundMember> members;
  /// `RoundOptions::version` as advanced by this round.
  std::optional<Version> version;

  /// Why each earlier attempt failed.
  std::vector<std::string> failures;
  Duration search_time{};    ///< Time spent in matchmaking.
  Duration failed_time{};    ///< Time spent in failed exchanges, mostly on detecting the failure.
  Duration exchange_time{};  ///< Time spent in the exchange that succeeded.
  /// The bytes of encoded parts and replies that this peer sent to and received from other
  /// reducers.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::vector<EncodedPart> encoded;  ///< The parts that this peer encoded.
  /// With `keep_replies`, the encoded reply for each part, in the order of the tensors' values. The
  /// buffers are empty if nothing was exchanged.
  std::vector<Buffer> replies;
};

}  // namespace thinwire
