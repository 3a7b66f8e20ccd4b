#pragma once

// Averaging, state downloads and a shared directory among peers that join and leave at any time.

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

/// How a peer joins a swarm.
struct SwarmOptions {
  /// The upper limit of `connections`.
  static constexpr int kMaxConnections = 32;

  /// The secret that all peers share. It is required, and defaults to THINWIRE_SECRET.
  std::optional<std::string> secret;
  /// The "HOST:PORT" of any peers that are already in the run. If empty, this peer starts the run.
  std::vector<std::string> peers;
  /// The "HOST" or "HOST:PORT" to listen on. The default is any free port, on loopback unless one
  /// of `peers` is on another machine.
  std::optional<std::string> listen;
  /// The "HOST:PORT" that other peers should dial, if this peer is behind a router or the like.
  std::optional<std::string> announce;
  /// The default is a full peer, or a client if other peers turn out to be unable to dial it.
  std::optional<PeerKind> kind;
  /// The speed of this peer's link, which is measured by default. With 0, the peer reduces nothing.
  std::optional<double> bytes_per_second;
  /// The number of connections for tensors to each peer. The default is 1, or 4 if the round trip
  /// exceeds 20 ms.
  std::optional<int> connections;
  /// A name for people, shown in `PeerInfo`.
  std::string label;
  /// How long joining may take.
  Duration timeout = std::chrono::seconds(30);
  /// How long a peer may be silent before it is lost. Use the same value on all peers.
  Duration heartbeat_timeout = std::chrono::seconds(3);

  /// Throws `std::invalid_argument` if an option is out of range or conflicts with another.
  void check() const;
};

/// The records under one key of the run's directory, which is a distributed hash table, and the
/// cost of the lookup.
struct Listing {
  std::map<std::string, std::string> values;  ///< By subkey.
  int hops = 0;                               ///< The length of the path to the nearest peer.
  int calls = 0;                              ///< The number of requests sent.
};

/// A handle to an asynchronous operation. `Swarm::wait` returns its result.
template <class Result>
struct Pending {
  Future future;                   ///< Completes when the operation ends.
  std::shared_ptr<Result> result;  ///< Valid once `future` has completed.
  /// Makes a round or a download end soon, with an error unless it has already succeeded.
  std::function<void()> cancel = [] {};
};

/// One peer of a run that peers join and leave at any time. Any thread may use it.
///
/// Methods that start an operation throw `std::invalid_argument` if the swarm is closed or an
/// argument exceeds its limit, and `Error` in a forked child. The operation's own errors are thrown
/// by `wait`.
class Swarm {
 public:
  /// The most bytes in a run name, a subkey, a label, or the key of a round or of a state.
  static constexpr std::size_t kMaxName = 256;
  /// The most bytes in the value of a directory record.
  static constexpr std::size_t kMaxValue = std::size_t{64} << 10;
  /// The longest lifetime of a directory record.
  static constexpr Duration kLongestLifetime = std::chrono::hours(24);

  /// Joins or starts the run `run_name`, and returns once this peer has joined.
  /// @throws std::invalid_argument if an option is invalid or there is no secret.
  /// @throws TimeoutError if none of `options.peers` answers within `options.timeout`.
  /// @throws Error if those peers have another secret or run name, or cannot dial a peer whose
  ///   `kind` requires it.
  Swarm(const std::string& run_name, const SwarmOptions& options);
  /// Starts joining over `uplink`, and returns at once. Wait for `joined()` before calling any
  /// method but `close`. Throws `std::invalid_argument` if an option is invalid.
  Swarm(Uplink uplink, const SwarmOptions& options);
  /// Opens the TLS network that the first constructor passes to the second. Throws
  /// `std::invalid_argument` if the name or an option is invalid, or there is no secret.
  static Uplink open(const std::string& run_name, const SwarmOptions& options);
  Swarm(Swarm&&) = default;
  /// Closes the swarm.
  ~Swarm();

  /// Completes once this peer has joined. The result is the kind that the peer turned out to be.
  const Pending<PeerKind>& joined() const { return joined_; }
  /// This peer's id, in hexadecimal.
  const std::string& id() const;
  /// The address for other peers' `SwarmOptions::peers`. Empty if this peer does not listen.
  const std::string& address() const;

  /// Averages tensors with a group of peers. If a member is lost, the others retry without it.
  /// After an error, the tensors are unchanged.
  /// @param tensors Floating-point tensors. The weighted mean replaces each `x`, or fills its
  ///   `out`.
  /// @param options The weight, and how the group is formed.
  /// @return The round's members, timings and traffic.
  /// @throws std::invalid_argument if an argument is invalid, a round with the same key is running,
  ///   or this peer is an auxiliary or an observer.
  /// @throws TimeoutError if no group forms within `options.timeout`.
  /// @throws MismatchError if the other peers have different tensors, codecs or options.
  /// @throws Error if the round is cancelled, or fails 10 times.
  RoundReport average(const std::vector<Part>& tensors, const RoundOptions& options = {});
  /// Starts `average`, and returns its handle. Do not touch the tensors until the round ends. The
  /// observers in the tensors' policies are not notified.
  Pending<RoundReport> average_async(const std::vector<Part>& tensors,
                                     const RoundOptions& options = {});
  /// Returns the codec state, such as residuals, after the last completed round under `key`.
  StateDict state_dict(const std::string& key = "") const;
  /// Restores a result of `state_dict` under `key`. This peer keeps its own seed. Throws
  /// `DecodeError` if `state` is damaged, and `std::invalid_argument` if a round under `key` is
  /// running.
  void load_state_dict(const StateDict& state, const std::string& key = "");

  /// Lets other peers download, under `key`, the snapshots that `source` makes.
  void offer_state(const std::string& key, SnapshotSource source);
  void offer_state(const std::string& key, QueriedSource source);
  /// Starts downloading the state offered under `options.key`. Peers with greater versions are
  /// tried first. If a peer fails to deliver, the result lists the failure, and nothing is thrown.
  /// Throws `std::invalid_argument` if the key or the query is too long.
  Pending<Download> download_state(const DownloadOptions& options = {});
  /// Publishes this peer's progress under `key`, without waiting. Throws `std::invalid_argument` if
  /// a number is non-finite.
  void report_progress(const std::string& key, const Progress& progress);
  /// Withdraws the state offer and the progress report under `key`.
  void withdraw(const std::string& key);

  /// Lists the live peers, including this peer. If `fresh` is false, the list comes from the last
  /// lookup, with no wait for the network.
  Pending<std::vector<PeerInfo>> peers(bool fresh = true);
  /// Returns this peer's totals of rounds and bytes.
  Pending<SwarmStats> stats();

  /// Stores a record in the run's directory, a distributed hash table.
  /// @param key The key to store the record under.
  /// @param value At most `kMaxValue` bytes.
  /// @param lifetime How long the record lives: positive, and at most `kLongestLifetime`.
  /// @param subkey Tells apart the records under one key.
  /// @return False if a stored record with the same subkey will outlive this record, or the storage
  ///   is full. Waiting throws `Error` if no peer of the directory can be reached.
  Pending<bool> put(const std::string& key, std::string value, Duration lifetime,
                    const std::string& subkey = "");
  /// Fetches the live records under `key`. Waiting throws `Error` if no peer of the directory can
  /// be reached.
  Pending<Listing> get(const std::string& key);

  /// Blocks until the operation ends. Returns its result, or throws its error.
  template <class Result>
  Result wait(const Pending<Result>& pending) const {
    await(pending.future);
    return *pending.result;
  }

  /// Cancels the running operations and leaves the run. Closing again does nothing.
  void close();

 private:
  struct State;

  void await(const Future& future) const;

  std::shared_ptr<State> state_;
  Pending<PeerKind> joined_;
};

}  // namespace thinwire
