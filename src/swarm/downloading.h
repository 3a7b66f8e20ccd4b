#pragma once

#include <deque>

#include "core/sha256.h"
#include "swarm/donor.h"

namespace thinwire::p2p {

/// One download. When a donor fails it goes to the next, and keeps what it has if that one's
/// snapshot is the same.
class Downloading : public std::enable_shared_from_this<Downloading> {
 public:
  Downloading(Self& self, Calls& calls, Roster& roster, DownloadOptions options,
              std::function<void(Download)> done);

  void start();
  /// `done` is not called.
  void cancel() { done_ = nullptr; }

 private:
  void list_donors();
  void next_donor();
  void on_manifest(const Manifest::Answer& manifest);
  void request_chunks();
  /// How many bytes may be requested and not yet received.
  std::uint64_t window();
  void on_chunk(std::uint64_t offset, const Buffer& chunk);
  void complete();
  void fail(const std::string& why);
  void watch_progress();
  void finish();

  /// Calls `handler` with the answer, unless the download has moved on since.
  template <class Request, class Handler>
  void ask(const Request& request, Lane lane, Handler handler);

  Self& self_;
  Calls& calls_;
  Roster& roster_;
  const DownloadOptions options_;
  std::function<void(Download)> done_;
  Download result_;
  Duration begun_;

  std::vector<Contact> donors_;  // The next is last.
  std::optional<Contact> donor_;
  int turn_ = 0;
  int passes_ = 0;
  Duration last_progress_{};

  std::optional<Manifest::Answer> manifest_;
  Buffer bytes_;
  Sha256 digest_;
  std::uint64_t whole_ = 0;  // All before this has come, and is in the digest.
  std::uint64_t requested_ = 0;
  std::set<std::uint64_t> early_;
  std::deque<Duration> arrivals_;  // Of the latest chunks.
  Duration fastest_chunk_{};       // From its request to its arrival.
};

}  // namespace thinwire::p2p
