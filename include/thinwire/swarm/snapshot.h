#pragma once

// Snapshots of a peer's state, and the options and result of downloading one.

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "thinwire/collective/group.h"
#include "thinwire/swarm/peer.h"
#include "thinwire/transport/buffer.h"

namespace thinwire {

/// Metadata and encoded tensors, captured at one moment. Copies of a snapshot share its bytes.
class Snapshot {
 public:
  /// A SHA-256 hash.
  using Digest = std::array<std::byte, 32>;

  /// Encodes each tensor whole, without error feedback. Equal input gives equal bytes on any peer.
  /// @param metadata Any bytes to send with the tensors.
  /// @param tensors The tensors, each with its codec or policy.
  /// @param version The version of the state.
  /// @throws std::invalid_argument if a codec cannot encode its tensor.
  Snapshot(std::string_view metadata, const std::vector<Part>& tensors, Version version = {});
  /// Parses a serialized snapshot.
  /// @param bytes The `bytes()` of another snapshot.
  /// @param digest The SHA-256 of `bytes`, which is not verified here.
  /// @param version The version of the state.
  /// @throws DecodeError if `bytes` is malformed.
  Snapshot(Buffer bytes, const Digest& digest, Version version);

  std::string_view metadata() const { return metadata_; }
  /// The encoded tensors, to pass to `decode`.
  const std::vector<std::span<const std::byte>>& tensors() const { return tensors_; }
  const Version& version() const { return version_; }
  /// The serialized metadata and tensors.
  const Buffer& bytes() const { return bytes_; }
  /// The SHA-256 of `bytes()`.
  const Digest& digest() const { return digest_; }

 private:
  /// Finds the metadata and the tensors in `bytes_`.
  void index();

  Buffer bytes_;
  Digest digest_;
  Version version_;
  std::string_view metadata_;
  std::vector<std::span<const std::byte>> tensors_;
};

/// Takes a snapshot, or else the reason why there is none. Any thread may call it.
using DeliverSnapshot = std::function<void(std::optional<Snapshot>, std::string why_not)>;
/// Makes a snapshot when another peer asks. The source runs on the swarm's thread, which it must
/// not block. It must call `deliver` once, now or later.
using SnapshotSource = std::function<void(DeliverSnapshot deliver)>;
/// A `SnapshotSource` that is told the `DownloadOptions::query`, so that it can send a part of its
/// state.
using QueriedSource = std::function<void(const std::string& query, DeliverSnapshot deliver)>;

/// The options of `Swarm::download_state`.
struct DownloadOptions {
  /// The key under which the state is offered.
  std::string key;
  /// If set, only a greater version is accepted. Rounds under `key` then wait for this peer until
  /// it next reports its progress, because otherwise it might never catch up.
  std::optional<Version> newer_than;
  /// The longest time that rounds wait because of `newer_than`.
  Duration hold = std::chrono::minutes(10);
  /// How long a donor, the peer that serves the state, may go without progress.
  Duration timeout = std::chrono::seconds(60);
  /// A larger snapshot is refused.
  std::uint64_t max_bytes = std::uint64_t{64} << 30;
  /// Says which part of the state is wanted, in at most `Swarm::kMaxValue` bytes.
  std::string query;
  /// If set, only the peer with this id is asked, and only once.
  std::optional<std::string> donor;
};

/// The outcome of `Swarm::download_state`.
struct Download {
  std::optional<Snapshot> snapshot;   ///< Empty if no donor delivered.
  bool exhausted = false;             ///< Whether donors exist, but all of them kept failing.
  std::string donor;                  ///< The id of the peer that delivered the snapshot.
  std::vector<std::string> failures;  ///< Why each earlier donor failed.
  std::uint64_t bytes_received = 0;   ///< Including the bytes from donors that failed.
  Duration time{};                    ///< How long the download took.
};

}  // namespace thinwire
