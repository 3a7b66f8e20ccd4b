#include "swarm/snapshot_server.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace thinwire::p2p {
namespace {

// More snapshots are cached only if they are small, as the parts of a state are.
constexpr std::size_t kMaxCached = 3;
constexpr std::size_t kMaxCachedBytes = std::size_t{128} << 20;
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

void SnapshotServer::offer(const std::string& key, QueriedSource source) {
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
  const KeyAndQuery wanted{request.key, request.query};
  waiting_[wanted].push_back(respond);
  if (waiting_[wanted].size() > 1) return;
  try {
    source->second(request.query, std::bind_front(&SnapshotServer::on_snapshot, this, wanted));
  } catch (const std::exception& error) {
    on_snapshot(wanted, std::nullopt, error.what());
  }
}

void SnapshotServer::on_snapshot(const KeyAndQuery& wanted, const std::optional<Snapshot>& snapshot,
                                 const std::string& failure) {
  const auto requests = waiting_.extract(wanted);
  if (!requests) return;
  if (snapshot)
    cache_.insert_or_assign(snapshot->digest(), CachedSnapshot{*snapshot, context_.now()});
  evict();
  for (const auto& respond : requests.mapped())
    snapshot ? respond(manifest_of(*snapshot)) : respond.refuse(failure);
}

void SnapshotServer::evict() {
  std::size_t bytes = 0;
  for (const auto& [digest, cached] : cache_) bytes += cached.snapshot.bytes().size();
  while (cache_.size() > kMaxCached && bytes > kMaxCachedBytes) {
    const auto oldest =
        std::ranges::min_element(cache_, {}, [](auto& entry) { return entry.second.last_used; });
    bytes -= oldest->second.snapshot.bytes().size();
    cache_.erase(oldest);
  }
}

}  // namespace thinwire::p2p
