#pragma once

#include <optional>
#include <string>
#include <vector>

#include "thinwire/codec/policy.h"
#include "thinwire/swarm/peer.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

enum class ReplyMode : std::uint8_t {
  kMean,        ///< Everyone gets the same bits.
  kDifference,  ///< Each gets the mean less what it sent, which loses less to a codec.
};

struct RoundOptions {
  static constexpr std::size_t kMaxGroupSize = 1024;
  static constexpr std::size_t kMaxNote = 4096;
  static constexpr std::size_t kMaxPartBytes = std::size_t{4} << 20;

  /// Only those with the same key meet. It also names the codec state, so feedback needs one.
  std::string key;
  /// With 0, the peer gets the mean and does not affect it.
  double weight = 1;
  ReplyMode reply = ReplyMode::kMean;
  /// For the way back. By default each tensor's own codec, but at least 4 unbiased bits if that
  /// needs feedback, which a reply cannot have.
  std::optional<Policy> reply_codec;
  /// How far to move towards the mean.
  double alpha = 1;

  /// A group starts once it has so many. By default, once every known peer is in.
  std::optional<std::size_t> group_size;
  /// The fewest that start when `matchmaking_time` is up.
  std::size_t min_group_size = 2;
  /// The fewest that must start a round and see it through.
  std::size_t quorum = 1;
  Duration matchmaking_time = std::chrono::seconds(5);
  /// How long a search may take, and how long an exchange may go without progress.
  Duration timeout = std::chrono::seconds(60);

  /// Tensors travel in parts of about so many encoded bytes.
  std::size_t part_bytes = std::size_t{64} << 10;
  /// Shown to the other members.
  std::string note;
  /// That of the caller's state. Only the greatest known goes ahead, and the others are `behind`.
  std::optional<Version> version;
  /// Whether to fill `RoundReport::replies`.
  bool keep_replies = false;

  /// Throws `std::invalid_argument` for a value out of range.
  void check() const;
};

struct RoundMember {
  std::string id;
  double weight = 0;   ///< What it counted for.
  bool finite = true;  ///< If not, its values were left out.
  bool auxiliary = false;
  std::size_t share = 0;  ///< How many values it reduced.
  std::string note;
};

/// A part that this peer has encoded with its tensor's codec.
struct EncodedPart {
  std::size_t tensor = 0;
  std::size_t index = 0;
  std::size_t part_size = 0;
};

struct RoundReport {
  /// Another peer has a greater version, so there was no round.
  bool behind = false;
  std::uint64_t id = 0;
  std::vector<RoundMember> members;
  /// What the given version has become.
  std::optional<Version> version;

  /// Why each earlier attempt failed.
  std::vector<std::string> failures;
  Duration search_time{};
  Duration failed_time{};  ///< In exchanges that failed, which is mostly waiting to know it.
  Duration exchange_time{};
  /// Of encoded parts and replies, between this peer and others.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::vector<EncodedPart> encoded;
  /// With `keep_replies`, the encoded reply for each part, in the order of the tensors' values.
  /// They are empty if nothing was exchanged.
  std::vector<Buffer> replies;
};

}  // namespace thinwire
