#include "swarm/snapshot_client.h"

#include <algorithm>
#include <utility>

namespace thinwire::p2p {
namespace {

constexpr int kMaxPasses = 3;
constexpr Duration kMaxRoundTrip = std::chrono::seconds(10);
constexpr std::size_t kMinWindow = 2 * ChunkRequest::kSize;
constexpr std::size_t kMaxWindow = 128 * ChunkRequest::kSize;
// A donor that is a client has only one connection, which its heartbeats must share.
constexpr std::size_t kMaxClientWindow = 8 * ChunkRequest::kSize;

}  // namespace

SnapshotClient::SnapshotClient(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
                               DownloadOptions options, std::function<void(Download)> done)
    : context_(context),
      rpc_(rpc),
      peer_table_(peer_table),
      options_(std::move(options)),
      done_(std::move(done)),
      started_at_(context.now()) {}

void SnapshotClient::start() {
  list_donors();
  check_progress();
}

void SnapshotClient::list_donors() {
  const auto choose = [this, keep_alive = shared_from_this()](std::vector<PeerRecord> peers) {
    if (!done_) return;
    std::erase_if(peers, [this](const PeerRecord& peer) {
      if (options_.donor) return to_hex(peer.contact.id) != options_.donor;
      const PeerProgress* const status = peer.progress_for(options_.key);
      return peer.contact.id == context_.id() || status == nullptr || !status->offers_state ||
             status->progress.version <= options_.newer_than;
    });
    result_.exhausted = !peers.empty() && passes_++ == kMaxPasses;
    if (peers.empty() || result_.exhausted) return finish();
    std::ranges::shuffle(peers, context_.random);
    std::ranges::stable_sort(peers, {}, [this](const PeerRecord& peer) {
      return std::pair(peer.progress_for(options_.key)->progress.version,
                       peer.contact.is_dialable());
    });
    for (const PeerRecord& peer : peers) donors_.push_back(peer.contact);
    next_donor();
  };
  if (!options_.donor) return peer_table_.fetch_peers(choose);
  // The caller has found the donor in the last lookup.
  context_.post([this, choose] { choose(peer_table_.cached_peers()); });
}

template <class Request, class Handler>
void SnapshotClient::call_donor(const Request& request, TrafficClass traffic_class,
                                Handler handler) {
  const auto on_reply = [this, keep_alive = shared_from_this(), attempt = attempt_,
                         handler](const auto& reply) {
    if (!done_ || attempt != attempt_) return;
    if (reply.failure) return fail(*reply.failure);
    last_progress_ = context_.now();
    try {
      handler(reply);
    } catch (const std::exception& error) {
      manifest_.reset();
      fail(error.what());
    }
  };
  rpc_.call(*donor_, request, on_reply, {}, traffic_class);
}

void SnapshotClient::next_donor() {
  if (donors_.empty() && options_.donor) {
    result_.exhausted = true;
    return finish();
  }
  if (donors_.empty()) {
    return context_.post_after(context_.heartbeat_interval,
                               [client = shared_from_this()] { client->list_donors(); });
  }
  donor_ = donors_.back();
  donors_.pop_back();
  last_progress_ = context_.now();
  ManifestRequest request{options_.key, options_.query};
  if (manifest_) request.resume_digest = manifest_->digest;
  call_donor(request, TrafficClass::kControl,
             [this](const auto& reply) { on_manifest(reply.response); });
}

void SnapshotClient::on_manifest(const ManifestRequest::Response& manifest) {
  if (manifest.version <= options_.newer_than) return fail("its state is no newer");
  if (manifest.size > options_.max_bytes)
    return fail(
        cat("its state has ", manifest.size, " bytes, and the limit is ", options_.max_bytes));
  if (!manifest_ || manifest_->digest != manifest.digest || manifest_->size != manifest.size) {
    bytes_ = {};
    bytes_ = Buffer::of_size(manifest.size);
    digest_ = Sha256();
    contiguous_bytes_ = 0;
  }
  manifest_ = manifest;
  next_offset_ = contiguous_bytes_;
  out_of_order_.clear();
  arrivals_.clear();
  min_latency_ = kMaxRoundTrip;
  request_chunks();
}

void SnapshotClient::request_chunks() {
  if (contiguous_bytes_ == bytes_.size()) return verify_and_finish();
  const std::uint64_t end = contiguous_bytes_ + window();
  for (; next_offset_ < std::min(end, bytes_.size()); next_offset_ += ChunkRequest::kSize) {
    call_donor(ChunkRequest{manifest_->digest, next_offset_}, TrafficClass::kBulk,
               [this, offset = next_offset_, sent_at = context_.now()](const auto& reply) {
                 arrivals_.push_back(context_.now());
                 min_latency_ = std::min(min_latency_, context_.now() - sent_at);
                 on_chunk(offset, reply.payload);
               });
  }
}

// The bytes that arrived in about two round trips are enough to fill the link. More would only wait
// in the donor's queue, and delay the parts of a round.
std::uint64_t SnapshotClient::window() {
  const Duration since = context_.now() - 2 * min_latency_ - context_.tick;
  while (!arrivals_.empty() && arrivals_.front() < since) arrivals_.pop_front();
  return std::clamp(arrivals_.size() * ChunkRequest::kSize, kMinWindow,
                    donor_->is_dialable() ? kMaxWindow : kMaxClientWindow);
}

void SnapshotClient::on_chunk(std::uint64_t offset, const Buffer& chunk) {
  const auto size_at = [this](std::uint64_t at) {
    return std::min(ChunkRequest::kSize, bytes_.size() - at);
  };
  if (chunk.size() != size_at(offset)) throw DecodeError("a chunk has the wrong size");
  std::ranges::copy(chunk.bytes(), bytes_.data() + offset);
  result_.bytes_received += chunk.size();
  for (out_of_order_.insert(offset); out_of_order_.erase(contiguous_bytes_) > 0;
       contiguous_bytes_ += size_at(contiguous_bytes_))
    digest_.add(bytes_.bytes().subspan(contiguous_bytes_, size_at(contiguous_bytes_)));
  request_chunks();
}

void SnapshotClient::verify_and_finish() {
  if (digest_.finish() != manifest_->digest)
    throw DecodeError("its state does not match its checksum");
  result_.snapshot.emplace(std::move(bytes_), manifest_->digest, manifest_->version);
  result_.donor = to_hex(donor_->id);
  finish();
}

void SnapshotClient::fail(const std::string& reason) {
  result_.failures.push_back(cat(std::exchange(donor_, std::nullopt)->name(), ": ", reason));
  ++attempt_;
  next_donor();
}

void SnapshotClient::check_progress() {
  if (done_ && donor_ && context_.now() - last_progress_ >= options_.timeout)
    fail(cat("nothing came for ", describe(options_.timeout)));
  if (!done_) return;
  context_.post_after(context_.tick, [client = shared_from_this()] { client->check_progress(); });
}

void SnapshotClient::finish() {
  result_.time = context_.now() - started_at_;
  std::exchange(done_, {})(std::move(result_));
}

}  // namespace thinwire::p2p
