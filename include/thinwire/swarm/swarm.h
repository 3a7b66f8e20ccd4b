#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "thinwire/codec/streams.h"
#include "thinwire/swarm/round.h"
#include "thinwire/swarm/snapshot.h"
#include "thinwire/transport/network.h"

namespace thinwire {

struct SwarmOptions {
  static constexpr int kMaxConnections = 32;

  /// By default, THINWIRE_SECRET. There has to be one.
  std::optional<std::string> secret;
  /// The "HOST:PORT" of any that are in the run already. Without one, this peer begins it.
  std::vector<std::string> peers;
  /// "HOST" or "HOST:PORT". By default any port, on loopback unless one of `peers` is elsewhere.
  std::optional<std::string> listen;
  /// The "HOST:PORT" at which others reach this peer, if a router or the like stands between.
  std::optional<std::string> announce;
  /// By default a full peer, or a client if it turns out that nobody can dial it.
  std::optional<PeerKind> kind;
  /// Its link's speed. By default it is measured. With 0, this peer reduces nothing.
  std::optional<double> bytes_per_second;
  /// For tensors, to each peer. By default 1, and 4 over a long link.
  std::optional<int> connections;
  /// For people to know it by.
  std::string label;
  /// How long joining may take.
  Duration timeout = std::chrono::seconds(30);
  /// How long a peer may be silent. Give all the same.
  Duration heartbeat_timeout = std::chrono::seconds(3);

  /// Throws `std::invalid_argument` for a value out of range.
  void check() const;
};

/// What the directory has under a key, and what it took to find out.
struct Listing {
  std::map<std::string, std::string> values;  ///< By subkey.
  int hops = 0;
  int calls = 0;
};

/// A result that is on its way. `Swarm::wait` gives it.
template <class Result>
struct Pending {
  Future future;
  std::shared_ptr<Result> result;
  /// Has it end soon, with an error unless it is too late for that.
  std::function<void()> cancel = [] {};
};

/// One peer of a run that others join and leave at will. Any thread may use it.
class Swarm {
 public:
  static constexpr std::size_t kMaxName = 256;
  static constexpr std::size_t kMaxValue = std::size_t{64} << 10;
  static constexpr Duration kLongestLifetime = std::chrono::hours(24);

  /// Returns once it has joined.
  Swarm(const std::string& run_name, const SwarmOptions& options);
  /// Returns at once. All but `close` must wait until it has `joined`.
  Swarm(Uplink uplink, const SwarmOptions& options);
  /// What the first constructor gives the second.
  static Uplink open(const std::string& run_name, const SwarmOptions& options);
  Swarm(Swarm&&) = default;
  ~Swarm();

  /// The result is the kind that it has turned out to be.
  const Pending<PeerKind>& joined() const { return joined_; }
  const std::string& id() const;
  /// For the `peers` of others. Empty if it does not listen.
  const std::string& address() const;

  /// Replaces the tensors, or fills their `out`, with the weighted mean of a group. On an error
  /// they are as they were. If a member is lost, the others try again without it.
  RoundReport average(const std::vector<Part>& tensors, const RoundOptions& options = {});
  /// The tensors belong to the round until it ends. Observers in their policies are not told.
  Pending<RoundReport> average_async(const std::vector<Part>& tensors,
                                     const RoundOptions& options = {});
  /// The codec state of the rounds under `key`.
  StateDict state_dict(const std::string& key = "") const;
  void load_state_dict(const StateDict& state, const std::string& key = "");

  /// Lets others download what `source` gives.
  void offer_state(const std::string& key, SnapshotSource source);
  /// Donors are tried from the greatest version down.
  Pending<Download> download_state(const DownloadOptions& options = {});
  void report_progress(const std::string& key, const Progress& progress);
  /// Ends the offer and the reports under `key`.
  void withdraw(const std::string& key);

  /// Those that are alive, this one included. Unless `fresh`, as of its last report, with no wait.
  Pending<std::vector<PeerInfo>> peers(bool fresh = true);
  Pending<SwarmStats> stats();

  /// Leaves a record in the directory. It is refused, with false, if one there will outlive it.
  Pending<bool> put(const std::string& key, std::string value, Duration lifetime,
                    const std::string& subkey = "");
  Pending<Listing> get(const std::string& key);

  /// Throws the error, if there is one.
  template <class Result>
  Result wait(const Pending<Result>& pending) const {
    await(pending.future);
    return *pending.result;
  }

  /// Cancels what is running, and takes its leave. Closing again does nothing.
  void close();

 private:
  struct State;

  void await(const Future& future) const;

  std::shared_ptr<State> state_;
  Pending<PeerKind> joined_;
};

}  // namespace thinwire
