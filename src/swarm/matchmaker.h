#pragma once

// The messages of matchmaking, and the coordinator's side of it.

#include <list>

#include "swarm/peer_table.h"

namespace thinwire::p2p {

/// A member of an averaging group.
struct Member {
  auto fields() {
    return std::tie(contact, bandwidth, auxiliary, weight, finite, needs_measurement, note);
  }

  bool can_reduce() const { return contact.is_dialable() && bandwidth.bytes_per_second != 0.0; }

  Contact contact;
  Bandwidth bandwidth;
  bool auxiliary = false;  ///< Whether the member only reduces, and sends no tensors.
  double weight = 0;
  bool finite = true;              ///< Whether all of the member's values are finite.
  bool needs_measurement = false;  ///< Whether the member wants this round to measure bandwidth.
  std::string note;
};

/// The group of one averaging round. Auxiliary members come last.
struct RoundGroup {
  auto fields() { return std::tie(id, members); }

  std::uint64_t id = 0;
  std::vector<Member> members;
};

/// Asks the coordinator for a group.
struct JoinRequest {
  static constexpr Method kMethod = Method::kJoin;
  auto fields() {
    return std::tie(key, member, schema, version, size, min_size, matchmaking_time, max_wait,
                    group_bits, previous_members);
  }

  std::string key;
  Member member;
  std::string schema;  ///< Describes the tensors and options, which must match within a group.
  std::optional<Version> version;     ///< Set by peers that advance a state in lockstep.
  std::optional<std::uint32_t> size;  ///< The group size. By default, all known peers.
  std::uint32_t min_size = 1;
  Duration matchmaking_time{};  ///< How long to wait for more peers once `min_size` have come.
  Duration max_wait{};          ///< How long the caller can wait in all.
  /// Moshpit's group key: the caller's indices in its last groups, the latest in the lowest bits.
  std::optional<std::uint64_t> group_bits;
  std::vector<Id> previous_members;  ///< The senders of the failed round, on a retry.

  /// If `group`, `coordinator` and `mismatch` are all empty, the caller's version is behind.
  struct Response {
    auto fields() { return std::tie(group, group_bits, coordinator, mismatch); }

    std::optional<RoundGroup> group;
    std::uint64_t group_bits = 0;         ///< For the caller's next request.
    std::optional<Contact> coordinator;   ///< Redirects the caller to another coordinator.
    std::optional<std::string> mismatch;  ///< How the caller's schema differs from another's.
  };
};

/// Cancels a `JoinRequest`.
struct WithdrawRequest {
  static constexpr Method kMethod = Method::kWithdraw;
  using Response = Empty;
  auto fields() { return std::tie(key, peer); }

  std::string key;
  Id peer;
};

/// The coordinator's side of matchmaking: it queues join requests by key and forms groups. Every
/// peer runs a matchmaker, which redirects callers unless that peer is the coordinator. It holds no
/// state that the next coordinator would need.
class Matchmaker {
 public:
  Matchmaker(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table);

  /// Starts forming groups. Call this after joining: until then, peers whose records have not
  /// arrived would count as gone.
  void open() { open_ = true; }

 private:
  /// A join request that awaits its response.
  struct Waiter {
    const Id& id() const { return request.member.contact.id; }

    JoinRequest request;
    ResponderTo<JoinRequest> respond;
    Duration arrived_at;
    /// Describes a different schema that another waiter under the same key had.
    std::optional<std::string> other_schema;
    bool responded = false;
  };
  using Waiters = std::vector<Waiter*>;

  /// The matchmaking state of one key.
  struct WaitQueue {
    std::list<Waiter> waiters;
    /// The peers that ask for groups of a fixed size, and roughly how many rounds each has had.
    std::map<Id, std::uint64_t> round_counts;
    /// Peers that a group waited for in vain. Groups do not wait for them until they ask to join.
    std::set<Id> skipped;
    std::uint64_t groups_formed = 0;
    std::string schema;  ///< The schema of the last group.
    Duration last_used{};
    Duration last_held{};  ///< When the queue last waited for a peer's download.
  };

  /// One pass over one queue, which responds to every request that can be decided now.
  class MatchPass;

  void enqueue(JoinRequest request, ResponderTo<JoinRequest> respond);
  void dequeue(const std::string& key, const Id& peer);
  void schedule_pass();
  void run_pass();

  PeerContext& context_;
  RpcEndpoint& rpc_;
  PeerTable& peer_table_;
  std::map<std::string, WaitQueue> queues_;
  std::set<std::string> active_keys_;  ///< The keys whose queues may have waiters.
  bool open_ = false;
  bool pass_scheduled_ = false;
};

}  // namespace thinwire::p2p
