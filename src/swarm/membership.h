#pragma once

// Joining a run through its initial peers, and reconnecting after failures.

#include "swarm/peer_table.h"
#include "thinwire/swarm/swarm.h"

namespace thinwire::p2p {

/// Joins the run, decides whether this peer is a full peer or a client, and finds a client's relay.
/// Lost peers are redialled with backoff, which reunites the sides of a network partition.
class Membership {
 public:
  using JoinCallback = std::function<void(const std::exception_ptr& error)>;

  /// `address` is where this peer expects others to dial it, or empty if it does not listen.
  Membership(PeerContext& context, RpcEndpoint& rpc, Dht& dht, PeerTable& peer_table,
             SwarmOptions options, std::string address);

  /// Calls `joined` once, with null on success.
  void join(JoinCallback joined);

 private:
  struct LostAddress {
    Duration since;
    Duration next_try;
  };

  void dial_initial_peers();
  void on_all_dials_failed();
  /// Asks `entry`, the first initial peer that answered, to dial this peer back.
  void check_address(const Contact& entry);
  void enter_run(const std::optional<Contact>& entry, bool reachable);
  void finish(const std::exception_ptr& error);

  void remember_lost(const std::string& address);
  void redial_lost();
  void find_relay(std::optional<Contact> relay = {});

  PeerContext& context_;
  RpcEndpoint& rpc_;
  Dht& dht_;
  PeerTable& peer_table_;
  const SwarmOptions options_;
  const std::string address_;

  JoinCallback on_joined_;
  Duration deadline_{};
  /// The errors of the current attempt to join, by address.
  std::map<std::string, std::string> dial_errors_;
  bool entry_found_ = false;      ///< Whether this attempt has reached another peer.
  bool is_initial_peer_ = false;  ///< Whether this peer is on its own list of initial peers.

  std::map<std::string, LostAddress> lost_addresses_;
  RpcEndpoint::WatchHandle relay_watch_;
};

}  // namespace thinwire::p2p
