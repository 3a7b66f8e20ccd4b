#pragma once

#include "swarm/roster.h"
#include "thinwire/swarm/snapshot.h"

namespace thinwire::p2p {

/// Asks for a snapshot to be made, unless the donor still has the one that is `begun`.
struct Manifest {
  static constexpr Method kMethod = Method::kManifest;
  auto fields() { return std::tie(key, begun); }

  std::string key;
  std::optional<Snapshot::Digest> begun;

  struct Answer {
    auto fields() { return std::tie(digest, size, version); }

    Snapshot::Digest digest{};
    std::uint64_t size = 0;
    Version version;
  };
};

struct Chunk {
  static constexpr Method kMethod = Method::kChunk;
  static constexpr std::size_t kSize = std::size_t{64} << 10;
  using Answer = Nothing;
  auto fields() { return std::tie(digest, offset); }

  Snapshot::Digest digest{};
  std::uint64_t offset = 0;
};

/// Serves snapshots. One is made only when somebody asks, and training goes on while it is sent.
class Donor {
 public:
  Donor(Self& self, Calls& calls);

  /// An empty source withdraws the offer. What a source delivers must come on the event loop.
  void offer(const std::string& key, SnapshotSource source);

 private:
  struct Kept {
    Snapshot snapshot;
    Duration used;
  };

  void describe(const Manifest& asked, const ResponderTo<Manifest>& respond);
  void deliver(const std::string& key, const std::optional<Snapshot>& snapshot,
               const std::string& why_not);

  Self& self_;
  std::map<std::string, SnapshotSource> sources_;
  std::map<std::string, std::vector<ResponderTo<Manifest>>> waiting_;
  std::map<Snapshot::Digest, Kept> kept_;
};

}  // namespace thinwire::p2p
