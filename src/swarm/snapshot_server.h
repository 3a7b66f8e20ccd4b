#pragma once

// The serving side of a state download. The peer that serves a snapshot is called the donor.

#include "swarm/peer_table.h"
#include "thinwire/swarm/snapshot.h"

namespace thinwire::p2p {

/// Asks for a snapshot's digest, size and version. The donor makes a new snapshot, unless it still
/// has the snapshot named by `resume_digest`.
struct ManifestRequest {
  static constexpr Method kMethod = Method::kManifest;
  auto fields() { return std::tie(key, query, resume_digest); }

  std::string key;
  std::string query;
  std::optional<Snapshot::Digest> resume_digest;

  struct Response {
    auto fields() { return std::tie(digest, size, version); }

    Snapshot::Digest digest{};
    std::uint64_t size = 0;
    Version version;
  };
};

/// Asks for up to `kSize` bytes of a snapshot, which arrive as the response's payload.
struct ChunkRequest {
  static constexpr Method kMethod = Method::kChunk;
  static constexpr std::size_t kSize = std::size_t{64} << 10;
  using Response = Empty;
  auto fields() { return std::tie(digest, offset); }

  Snapshot::Digest digest{};
  std::uint64_t offset = 0;
};

/// Serves snapshots. A snapshot is made only on request, and training continues while it is sent.
class SnapshotServer {
 public:
  SnapshotServer(PeerContext& context, RpcEndpoint& rpc);

  /// An empty `source` withdraws the offer. The source must deliver on the event loop's thread.
  void offer(const std::string& key, QueriedSource source);

 private:
  using KeyAndQuery = std::pair<std::string, std::string>;
  struct CachedSnapshot {
    Snapshot snapshot;
    Duration last_used;
  };

  void on_manifest_request(const ManifestRequest& request,
                           const ResponderTo<ManifestRequest>& respond);
  void on_snapshot(const KeyAndQuery& wanted, const std::optional<Snapshot>& snapshot,
                   const std::string& failure);
  void evict();

  PeerContext& context_;
  std::map<std::string, QueriedSource> sources_;
  /// The requests that wait for a snapshot to be made.
  std::map<KeyAndQuery, std::vector<ResponderTo<ManifestRequest>>> waiting_;
  std::map<Snapshot::Digest, CachedSnapshot> cache_;
};

}  // namespace thinwire::p2p
