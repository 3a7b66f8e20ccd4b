#pragma once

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

/// Metadata and encoded tensors as they were at one moment. Copies share the bytes.
class Snapshot {
 public:
  using Digest = std::array<std::byte, 32>;

  /// Encodes each tensor whole, and without feedback. Equal input gives equal bytes on any peer.
  Snapshot(std::string_view metadata, const std::vector<Part>& tensors, Version version = {});
  /// From the `bytes` of another, whose SHA-256 is `digest`. Throws `DecodeError`.
  Snapshot(Buffer bytes, const Digest& digest, Version version);

  std::string_view metadata() const { return metadata_; }
  /// For `decode`.
  const std::vector<std::span<const std::byte>>& tensors() const { return tensors_; }
  const Version& version() const { return version_; }
  const Buffer& bytes() const { return bytes_; }
  const Digest& digest() const { return digest_; }

 private:
  void index();

  Buffer bytes_;
  Digest digest_;
  Version version_;
  std::string_view metadata_;
  std::vector<std::span<const std::byte>> tensors_;
};

/// Asked on the swarm's thread, which it must not hold up. It is to call `deliver` once, from any
/// thread, with a snapshot or else with the reason why there is none.
using DeliverSnapshot = std::function<void(std::optional<Snapshot>, std::string why_not)>;
using SnapshotSource = std::function<void(DeliverSnapshot deliver)>;

struct DownloadOptions {
  std::string key;
  /// Takes only a greater version, and has rounds under `key` wait meanwhile: until this peer next
  /// reports its progress, and for `hold` at most. Otherwise it might never catch up.
  std::optional<Version> newer_than;
  Duration hold = std::chrono::minutes(10);
  /// How long a donor may go without progress.
  Duration timeout = std::chrono::seconds(60);
  std::uint64_t max_bytes = std::uint64_t{64} << 30;
};

struct Download {
  std::optional<Snapshot> snapshot;  ///< None if no donor delivered.
  bool exhausted = false;  ///< Then: whether there are donors still, which have kept failing.
  std::string donor;
  std::vector<std::string> failures;
  std::uint64_t bytes_received = 0;
  Duration time{};
};

}  // namespace thinwire
