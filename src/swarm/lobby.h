#pragma once

#include <list>

#include "swarm/roster.h"

namespace thinwire::p2p {

struct Member {
  auto fields() {
    return std::tie(contact, bandwidth, auxiliary, weight, finite, unmeasured, note);
  }

  bool can_reduce() const { return contact.direct() && bandwidth.bytes_per_second != 0.0; }

  Contact contact;
  Bandwidth bandwidth;
  bool auxiliary = false;
  double weight = 0;
  bool finite = true;
  bool unmeasured = false;  ///< It asks for a round in which bandwidths show.
  std::string note;
};

/// A group for one round. Its auxiliary members come last.
struct Party {
  auto fields() { return std::tie(id, members); }

  std::uint64_t id = 0;
  std::vector<Member> members;
};

/// Asks the host for a group.
struct Join {
  static constexpr Method kMethod = Method::kJoin;
  auto fields() {
    return std::tie(key, member, terms, version, size, smallest, patience, limit, bits, partners);
  }

  std::string key;
  Member member;
  std::string terms;  ///< All that shapes the exchange, in words.
  std::optional<Version> version;
  std::optional<std::uint32_t> size;
  std::uint32_t smallest = 1;
  Duration patience{};  ///< How long it would wait for a better group.
  Duration limit{};     ///< How long it can.
  /// Its places in its last groups, the latest in the lowest bits.
  std::optional<std::uint64_t> bits;
  std::vector<Id> partners;  ///< Those of a round that it is trying again.

  /// With none of these, the caller is behind.
  struct Answer {
    auto fields() { return std::tie(party, bits, host, mismatch); }

    std::optional<Party> party;
    std::uint64_t bits = 0;
    std::optional<Contact> host;
    std::optional<std::string> mismatch;
  };
};

struct Withdraw {
  static constexpr Method kMethod = Method::kWithdraw;
  using Answer = Nothing;
  auto fields() { return std::tie(key, peer); }

  std::string key;
  Id peer;
};

/// The host's side of matchmaking. It keeps nothing that its successor would need.
class Lobby {
 public:
  Lobby(Self& self, Calls& calls, Roster& roster);

  /// Until then, it would take those whose cards it lacks for gone.
  void open() { open_ = true; }

 private:
  struct Waiter {
    const Id& id() const { return join.member.contact.id; }

    Join join;
    ResponderTo<Join> respond;
    Duration arrived;
    std::optional<std::string> rival;  // Other terms that it has met.
    bool answered = false;
  };
  using Waiters = std::vector<Waiter*>;

  struct Room {
    std::list<Waiter> waiters;
    // Those that come for groups of a given size, and about how many rounds they have had.
    std::map<Id, std::uint64_t> regulars;
    std::set<Id> excused;  // They have kept a group waiting in vain.
    std::uint64_t groups = 0;
    std::string terms;  // Of the last.
    Duration used{};
    Duration held{};  // When it last waited for a download.
  };

  // One look at one room.
  class Review;

  void admit(Join join, ResponderTo<Join> respond);
  void dismiss(const std::string& key, const Id& peer);
  void review_soon();
  void review();

  Self& self_;
  Calls& calls_;
  Roster& roster_;
  std::map<std::string, Room> rooms_;
  std::set<std::string> occupied_;
  bool open_ = false;
  bool review_due_ = false;
};

}  // namespace thinwire::p2p
