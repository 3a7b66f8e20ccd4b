#include "swarm/lobby.h"

#include <algorithm>
#include <utility>

#include "thinwire/swarm/round.h"

namespace thinwire::p2p {
namespace {

constexpr Duration kMemory = std::chrono::minutes(30);

}  // namespace

class Lobby::Review {
 public:
  Review(Lobby& lobby, const std::string& key, Room& room, const std::vector<Card>& cards)
      : lobby_(lobby), self_(lobby.self_), key_(key), room_(room) {
    for (const Card& card : cards) cards_.emplace(card.contact.id, &card);
    const auto gone = [this](const Id& id) { return !cards_.contains(id); };
    std::erase_if(room.regulars, [&](const auto& entry) { return gone(entry.first); });
    std::erase_if(room.excused, gone);
  }

  void run() {
    turn_away();
    std::map<std::string, Waiters> by_terms;
    for (Waiter& waiter : room_.waiters) {
      by_terms[waiter.join.terms].push_back(&waiter);
      present_.insert(waiter.id());
    }
    for (const auto& [terms, waiters] : by_terms) {
      const auto& other = terms == by_terms.begin()->first ? *by_terms.rbegin() : *by_terms.begin();
      // A peer that is downloading may have outdated terms, which must not fail the others.
      if (other.first != terms && !downloading(other.second[0]->id())) {
        for (Waiter* waiter : waiters)
          waiter->rival = cat(other.second[0]->join.member.contact.name(), " has ", other.first);
      }
      match(waiters);
    }
    room_.waiters.remove_if([](const Waiter& waiter) { return waiter.answered; });
  }

 private:
  // Those that are gone, that belong with another host, or that are behind.
  void turn_away() {
    const auto host = lobby_.roster_.host();
    room_.waiters.remove_if([&](const Waiter& waiter) {
      const bool listed = cards_.contains(waiter.id()) || now_ - waiter.arrived < self_.beat;
      if (host && host->id != self_.id()) {
        waiter.respond({.host = host});
      } else if (!listed || lobby_.calls_.lost(waiter.id())) {
        waiter.respond.refuse("the host has not heard from this peer");
      } else {
        return false;
      }
      return true;
    });

    std::optional<Version> best;
    for (const Waiter& waiter : room_.waiters) best = std::max(best, waiter.join.version);
    for (const auto& [id, card] : cards_) {
      const Standing* const standing = card->standing(key_);
      // A waiter's own word is newer than its card.
      if (standing != nullptr && standing->offers_state &&
          std::ranges::count(room_.waiters, id, &Waiter::id) == 0)
        best = std::max(best, std::optional(standing->progress.version));
    }
    room_.waiters.remove_if([&](const Waiter& waiter) {
      const bool behind = waiter.join.version && waiter.join.version < best;
      if (behind) waiter.respond({});
      return behind;
    });
  }

  bool downloading(const Id& id) const {
    const auto found = cards_.find(id);
    const Standing* const standing =
        found == cards_.end() ? nullptr : found->second->standing(key_);
    return standing != nullptr && standing->progress.downloading;
  }

  // Those that a group should wait for. Peers in lockstep wait only for their own kind.
  std::vector<Id> absent(bool lockstep) {
    std::vector<Id> ids;
    for (const auto& [id, card] : cards_) {
      const Standing* const standing = card->standing(key_);
      if (card->kind == PeerKind::kAuxiliary || present_.contains(id)) continue;
      if (lockstep && standing == nullptr) continue;
      if (lockstep && standing->progress.downloading && !standing->progress.waiting) continue;
      if (lockstep && standing->catching_up) {
        room_.excused.erase(id);
        room_.held = now_;
      }
      if (!room_.excused.contains(id)) ids.push_back(id);
    }
    return ids;
  }

  // The clock starts once there are enough for a group, so that one who came long before the others
  // does not go off with the first of them.
  bool out_of_time(const Waiters& waiters, std::size_t enough) const {
    if (waiters.size() < enough) return false;
    const Waiter& last = *waiters[enough - 1];
    return now_ >= std::max(last.arrived, room_.held) + last.join.patience ||
           std::ranges::any_of(waiters, [this](const Waiter* waiter) {
             return room_.held < waiter->arrived && now_ >= waiter->arrived + waiter->join.limit;
           });
  }

  void match(Waiters waiters) {
    const Join& first = waiters[0]->join;
    const std::vector<Id> missing = absent(first.version.has_value());
    const bool trains_alone = first.smallest == 1 && first.terms == room_.terms;
    if (waiters.size() == 1 && waiters[0]->rival && !trains_alone) {
      if (missing.empty() || out_of_time(waiters, 1)) report_mismatch(*waiters[0]);
      return;
    }
    if (first.size) {
      regroup_survivors(waiters);
      match_by_bits(waiters, *first.size);
      if (!out_of_time(waiters, first.smallest)) return;
      mix(waiters, *first.size);
      if (waiters.size() >= first.smallest) form(waiters, /*mixed=*/true);
      return;
    }
    if (waiters.size() < first.smallest) return;
    if (!missing.empty() && !out_of_time(waiters, first.smallest)) return;
    room_.excused.insert(missing.begin(), missing.end());
    waiters.resize(std::min(waiters.size(), RoundOptions::kMaxGroupSize));
    form(waiters);
  }

  static void report_mismatch(Waiter& waiter) {
    waiter.respond({.mismatch = cat("peers disagree: this one has ", waiter.join.terms, ", but ",
                                    *waiter.rival)});
    waiter.answered = true;
  }

  // Nobody is coming to fill the place of a member that was lost.
  void regroup_survivors(Waiters& waiters) {
    for (const Waiter* waiter : Waiters(waiters)) {
      if (waiter->answered || waiter->join.partners.empty()) continue;
      Waiters group;
      std::ranges::copy_if(waiters, std::back_inserter(group), [&](const Waiter* other) {
        return other->join.partners == waiter->join.partners;
      });
      const auto alive = [this](const Id& id) { return cards_.contains(id); };
      if (group.size() < waiter->join.smallest ||
          std::ssize(group) < std::ranges::count_if(waiter->join.partners, alive))
        continue;
      form(group);
      drop_answered(waiters);
    }
  }

  // Moshpit (Ryabinin et al., 2021): those meet that had the same places in their last groups, so
  // groupmates part ways. The number of bits compared follows the number of peers.
  void match_by_bits(Waiters& waiters, std::size_t size) {
    const std::uint64_t mask = std::bit_ceil(ceil_div(room_.regulars.size(), size)) - 1;
    std::map<std::uint64_t, Waiters> by_bits;
    Waiters newcomers;
    for (Waiter* waiter : waiters) {
      const auto& bits = waiter->join.bits;
      (bits ? by_bits[*bits & mask] : newcomers).push_back(waiter);
    }
    take_in_order(newcomers, size);
    for (auto& [bits, alike] : by_bits) {
      take_in_order(alike, size);
      if (alike.empty() || alike.size() + newcomers.size() < size) continue;
      alike.insert(alike.end(), newcomers.begin(), newcomers.end());
      take_in_order(alike, size);
      drop_answered(newcomers);
    }
    drop_answered(waiters);
    if (waiters.size() >= size && !worth_waiting(waiters, size)) mix(waiters, size);
  }

  // Whether others are due who might have the right bits. Those that are late no longer count.
  bool worth_waiting(const Waiters& waiters, std::size_t size) {
    const std::uint64_t round = last_round(waiters);
    const auto due = [&](const auto& entry) {
      return entry.second <= round && !present_.contains(entry.first);
    };
    if (now_ - waiters[size - 1]->arrived >= self_.beat) std::erase_if(room_.regulars, due);
    return std::ranges::any_of(room_.regulars, due);
  }

  std::uint64_t last_round(const Waiters& waiters) const {
    std::uint64_t round = 0;
    for (const Waiter* waiter : waiters) {
      const auto found = room_.regulars.find(waiter->id());
      if (found != room_.regulars.end()) round = std::max(round, found->second);
    }
    return round;
  }

  // At random and with new bits, or the last to come might only ever meet each other.
  void mix(Waiters& waiters, std::size_t size) {
    std::ranges::shuffle(waiters, self_.random);
    take_in_order(waiters, size, /*mixed=*/true);
    std::ranges::sort(waiters, {}, &Waiter::arrived);
  }

  void take_in_order(Waiters& waiters, std::size_t size, bool mixed = false) {
    while (waiters.size() >= size) {
      form({waiters.begin(), waiters.begin() + static_cast<std::ptrdiff_t>(size)}, mixed);
      drop_answered(waiters);
    }
  }

  static void drop_answered(Waiters& waiters) {
    std::erase_if(waiters, [](const Waiter* waiter) { return waiter->answered; });
  }

  void form(Waiters group, bool mixed = false) {
    std::ranges::shuffle(group, self_.random);
    Party party{self_.random()};
    for (const Waiter* waiter : group) party.members.push_back(waiter->join.member);
    const bool possible = group.size() == 1 || add_helpers(party);
    const std::uint64_t round = last_round(group);
    const int width = static_cast<int>(std::bit_width(group[0]->join.size.value_or(1) - 1));
    for (std::size_t place = 0; place < group.size(); ++place) {
      Waiter& waiter = *group[place];
      waiter.answered = true;
      if (waiter.join.size) room_.regulars[waiter.id()] = round + 1;
      if (possible) {
        const std::uint64_t bits = waiter.join.bits.value_or(room_.groups) << width | place;
        waiter.respond({party, mixed ? self_.random() : bits});
      } else {
        waiter.respond.refuse(
            "no peer can reduce, as each is a client or has a bandwidth of 0: start one that the "
            "others can dial, with `thinwire peer`");
      }
    }
    ++room_.groups;
    room_.terms = group[0]->join.terms;
  }

  // Returns whether anyone can reduce.
  bool add_helpers(Party& party) const {
    std::vector<Member> helpers;
    for (const auto& [id, card] : cards_) {
      if (card->kind == PeerKind::kAuxiliary)
        helpers.push_back({card->contact, card->bandwidth, true});
    }
    std::erase_if(helpers, std::not_fn(&Member::can_reduce));
    std::ranges::sample(helpers, std::back_inserter(party.members), std::ssize(party.members),
                        self_.random);
    if (std::ranges::any_of(party.members, &Member::can_reduce)) return true;
    // Clients make do with a full peer that is not taking part.
    for (const auto& [id, card] : cards_) {
      if (const Member idle{card->contact, card->bandwidth, true}; idle.can_reduce()) {
        party.members.push_back(idle);
        return true;
      }
    }
    return false;
  }

  Lobby& lobby_;
  Self& self_;
  const std::string& key_;
  Room& room_;
  const Duration now_ = self_.now();
  std::map<Id, const Card*> cards_;
  std::set<Id> present_;
};

Lobby::Lobby(Self& self, Calls& calls, Roster& roster)
    : self_(self), calls_(calls), roster_(roster) {
  calls.serve<Join>([this](Join join, const Buffer&, ResponderTo<Join> respond) {
    admit(std::move(join), std::move(respond));
  });
  calls.serve<Withdraw>([this](const Withdraw& asked, const Buffer&, const auto& respond) {
    dismiss(asked.key, asked.peer);
    respond({});
  });
  calls.when_lost([this](const Id&, bool) { review_soon(); });
  self.every(self.tick, [this] { review(); });
  self.every(kMemory, [this] {
    std::erase_if(rooms_, [this](const auto& entry) {
      return !occupied_.contains(entry.first) && self_.now() - entry.second.used > kMemory;
    });
  });
}

void Lobby::admit(Join join, ResponderTo<Join> respond) {
  const Member& member = join.member;
  if (member.weight < 0 || member.auxiliary || member.bandwidth.bytes_per_second.value_or(0) < 0 ||
      member.note.size() > RoundOptions::kMaxNote || join.smallest == 0 || join.size == 0U ||
      join.size > RoundOptions::kMaxGroupSize) {
    throw DecodeError("the request to join is invalid");
  }
  dismiss(join.key, member.contact.id);
  occupied_.insert(join.key);
  Room& room = rooms_[join.key];
  room.used = self_.now();
  if (join.size) room.regulars.try_emplace(member.contact.id);
  room.excused.erase(member.contact.id);
  room.waiters.push_back({std::move(join), std::move(respond), self_.now()});
  review_soon();
}

void Lobby::dismiss(const std::string& key, const Id& peer) {
  if (!occupied_.contains(key)) return;
  rooms_.at(key).waiters.remove_if([&](const Waiter& waiter) {
    if (waiter.id() == peer) waiter.respond.refuse("it was withdrawn");
    return waiter.id() == peer;
  });
}

void Lobby::review_soon() {
  if (!std::exchange(review_due_, true)) self_.soon([this] { review(); });
}

void Lobby::review() {
  review_due_ = false;
  if (!open_ || occupied_.empty()) return;
  const std::vector<Card> cards = roster_.held();
  std::erase_if(occupied_, [&](const std::string& key) {
    Room& room = rooms_.at(key);
    Review(*this, key, room, cards).run();
    return room.waiters.empty();
  });
}

}  // namespace thinwire::p2p
