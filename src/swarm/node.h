#pragma once

#include "swarm/averaging.h"
#include "swarm/downloading.h"
#include "swarm/membership.h"

namespace thinwire::p2p {

/// All of one peer that lives on the event loop.
class Node {
 public:
  using Cancel = std::function<void(const std::string& why)>;

  Node(Uplink uplink, const SwarmOptions& options);

  void join(std::function<void(PeerKind, const std::exception_ptr&)> joined);
  /// `left` may destroy the node.
  void leave(const std::function<void()>& left);

  /// The number is for `cancel`.
  void average(std::uint64_t number, std::shared_ptr<const Plan> plan, RoundOptions options,
               Memory memory, Averaging::Done done);
  void download(std::uint64_t number, const DownloadOptions& options,
                std::function<void(Download, const std::exception_ptr&)> done);
  void cancel(std::uint64_t number, const std::string& why);

  void offer(const std::string& key, SnapshotSource source);
  void report(const std::string& key, const Progress& progress);
  void withdraw(const std::string& key);
  void peers(bool fresh, std::function<void(std::vector<PeerInfo>)> done);
  SwarmStats stats();

  Directory& directory() { return directory_; }

 private:
  void hold_rounds(const std::string& key, Duration limit);
  void release_rounds(const std::string& key);
  void wait_until_gone(Duration deadline, const std::function<void()>& left);

  Self self_;
  Calls calls_;
  Directory directory_{self_, calls_};
  Roster roster_{self_, calls_, directory_};
  Membership membership_;
  Lobby lobby_{self_, calls_, roster_};
  Reducer reducer_{self_, calls_};
  Donor donor_{self_, calls_};

  std::map<std::uint64_t, Cancel> running_;
  std::map<std::string, Duration> held_until_;
};

}  // namespace thinwire::p2p
