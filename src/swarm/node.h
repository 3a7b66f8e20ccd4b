#pragma once

// A swarm averages tensors among peers that join, leave and fail at any time. The design follows
// hivemind (Ryabinin and Gusev, 2020) and Moshpit SGD (Ryabinin et al., 2021).
//
// Peers exchange RPCs (rpc_endpoint.h) over connections that are dialled on demand
// (connection_pool.h). They join through any known address (membership.h) and form a Kademlia DHT
// (dht.h), in which each peer keeps renewing a record about itself (peer_table.h). The peer whose
// id is nearest to the key of those records is the coordinator. The coordinator holds no state that
// a successor needs, so its loss does not stop the run.
//
// An averaging round (averaging_op.h) has three phases. In matchmaking, each peer asks the
// coordinator for a group (matchmaking_client.h, matchmaker.h). The group then runs a butterfly
// all-reduce: the tensors are split into parts (round_plan.h), each part is assigned to one member
// according to bandwidth (shares.h), every member sends that reducer its encoded copy of the part
// (round_sender.h), and the reducer replies with the weighted mean (reducer.h). Finally the members
// vote, so that the survivors of a failure either all apply the result or all retry without the
// lost member. A peer that is new or behind downloads a snapshot of another peer's state
// (snapshot_client.h, snapshot_server.h).

#include "swarm/averaging_op.h"
#include "swarm/membership.h"
#include "swarm/snapshot_client.h"

namespace thinwire::p2p {

/// Owns the components of one peer, and runs only on the event loop. `Swarm` posts its calls here.
class Node {
 public:
  using Cancel = std::function<void(const std::string& reason)>;

  Node(Uplink uplink, const SwarmOptions& options);

  void join(std::function<void(PeerKind, const std::exception_ptr&)> joined);
  /// Cancels the running operations and closes the connections. `on_left` may destroy the node.
  void leave(const std::function<void()>& on_left);

  /// `op_id` identifies the operation for `cancel`, here and in `download`.
  void average(std::uint64_t op_id, std::shared_ptr<const RoundPlan> plan, RoundOptions options,
               KeyState key_state, AveragingOp::Callback done);
  void download(std::uint64_t op_id, const DownloadOptions& options,
                std::function<void(Download, const std::exception_ptr&)> done);
  void cancel(std::uint64_t op_id, const std::string& reason);

  void offer(const std::string& key, QueriedSource source);
  void report(const std::string& key, const Progress& progress);
  void withdraw(const std::string& key);
  void peers(bool fresh, std::function<void(std::vector<PeerInfo>)> done);
  SwarmStats stats();

  Dht& dht() { return dht_; }

 private:
  /// Makes the rounds under `key` wait for this peer until `release_rounds`, or for at most
  /// `limit`.
  void hold_rounds(const std::string& key, Duration limit);
  void release_rounds(const std::string& key);
  void wait_until_closed(Duration deadline, const std::function<void()>& on_left);

  PeerContext context_;
  RpcEndpoint rpc_;
  Dht dht_{context_, rpc_};
  PeerTable peer_table_{context_, rpc_, dht_};
  Membership membership_;
  Matchmaker matchmaker_{context_, rpc_, peer_table_};
  Reducer reducer_{context_, rpc_};
  SnapshotServer snapshot_server_{context_, rpc_};

  std::map<std::uint64_t, Cancel> running_;     ///< By operation id.
  std::map<std::string, Duration> held_until_;  ///< The deadlines of `hold_rounds`, by key.
};

}  // namespace thinwire::p2p
