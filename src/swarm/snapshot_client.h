#pragma once

// The receiving side of a state download.

#include <deque>

#include "core/sha256.h"
#include "swarm/snapshot_server.h"

namespace thinwire::p2p {

/// Downloads one snapshot in chunks. If a donor fails, the client moves on to the next donor, and
/// resumes where it stopped if that donor's snapshot has the same digest.
class SnapshotClient : public std::enable_shared_from_this<SnapshotClient> {
 public:
  SnapshotClient(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
                 DownloadOptions options, std::function<void(Download)> done);

  void start();
  /// Stops the download without calling `done`.
  void cancel() { done_ = nullptr; }

 private:
  void list_donors();
  void next_donor();
  void on_manifest(const ManifestRequest::Response& manifest);
  void request_chunks();
  /// How many bytes may be requested and not yet received.
  std::uint64_t window();
  void on_chunk(std::uint64_t offset, const Buffer& chunk);
  void verify_and_finish();
  void fail(const std::string& reason);
  void check_progress();
  void finish();

  /// Passes the reply to `handler`, unless the download has ended or changed donors since.
  template <class Request, class Handler>
  void call_donor(const Request& request, TrafficClass traffic_class, Handler handler);

  PeerContext& context_;
  RpcEndpoint& rpc_;
  PeerTable& peer_table_;
  const DownloadOptions options_;
  std::function<void(Download)> done_;
  Download result_;
  Duration started_at_;

  std::vector<Contact> donors_;  ///< The donors still to try, from the back.
  std::optional<Contact> donor_;
  int attempt_ = 0;  ///< Counts failed donors, so that their late replies are ignored.
  int passes_ = 0;   ///< How often the list of donors has been fetched.
  Duration last_progress_{};

  std::optional<ManifestRequest::Response> manifest_;
  Buffer bytes_;
  Sha256 digest_;
  std::uint64_t contiguous_bytes_ = 0;    ///< The prefix that has arrived and is in `digest_`.
  std::uint64_t next_offset_ = 0;         ///< The offset of the next chunk to request.
  std::set<std::uint64_t> out_of_order_;  ///< The offsets of chunks received beyond the prefix.
  std::deque<Duration> arrivals_;         ///< The arrival times of the latest chunks.
  Duration min_latency_{};                ///< The shortest time from a request to its chunk.
};

}  // namespace thinwire::p2p
