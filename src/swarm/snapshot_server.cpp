#include "swarm/snapshot_server.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxCached = 3;
// How long an unused snapshot is cached, in heartbeat timeouts.
constexpr int kEvictionTimeoutFactor = 10;

ManifestRequest::Response manifest_of(const Snapshot& snapshot) {
  return {snapshot.digest(), snapshot.bytes().size(), snapshot.version()};
}

}  // namespace

SnapshotServer::SnapshotServer(PeerContext& context, RpcEndpoint& rpc) : context_(context) {
  rpc.serve<ManifestRequest>(
      [this](const ManifestRequest& request, const Buffer&, const auto& respond) {
        on_manifest_request(request, respond);
      });
  rpc.serve<ChunkRequest>([this](const ChunkRequest& request, const Buffer&, const auto& respond) {
    const auto found = cache_.find(request.digest);
    if (found == cache_.end() || request.offset >= found->second.snapshot.bytes().size())
      throw Error("it no longer has that snapshot");
    found->second.last_used = context_.now();
    const Buffer rest = found->second.snapshot.bytes().after(request.offset);
    respond({}, rest.first(std::min(rest.size(), ChunkRequest::kSize)));
  });
  context.post_every(context.heartbeat_timeout, [this] {
    std::erase_if(cache_, [this](const auto& entry) {
      return context_.now() - entry.second.last_used >
             kEvictionTimeoutFactor * context_.heartbeat_timeout;
    });
  });
}

void SnapshotServer::offer(const std::string& key, SnapshotSource source) {
  if (!source) return static_cast<void>(sources_.erase(key));
  sources_[key] = std::move(source);
}

void SnapshotServer::on_manifest_request(const ManifestRequest& request,
                                         const ResponderTo<ManifestRequest>& respond) {
  if (request.resume_digest && cache_.contains(*request.resume_digest))
    return respond(manifest_of(cache_.at(*request.resume_digest).snapshot));
  const auto source = sources_.find(request.key);
  if (source == sources_.end()) throw Error("it offers no state");
  // Requests that arrive while a snapshot is being made share that snapshot.
  waiting_[request.key].push_back(respond);
  if (waiting_[request.key].size() > 1) return;
  try {
    source->second([this, key = request.key](const auto& snapshot, const std::string& failure) {
      on_snapshot(key, snapshot, failure);
    });
  } catch (const std::exception& error) {
    on_snapshot(request.key, std::nullopt, error.what());
  }
}

void SnapshotServer::on_snapshot(const std::string& key, const std::optional<Snapshot>& snapshot,
                                 const std::string& failure) {
  if (snapshot)
    cache_.insert_or_assign(snapshot->digest(), CachedSnapshot{*snapshot, context_.now()});
  if (cache_.size() > kMaxCached)
    cache_.erase(
        std::ranges::min_element(cache_, {}, [](auto& entry) { return entry.second.last_used; }));
  for (const auto& respond : std::exchange(waiting_[key], {}))
    snapshot ? respond(manifest_of(*snapshot)) : respond.refuse(failure);
}

}  // namespace thinwire::p2p
