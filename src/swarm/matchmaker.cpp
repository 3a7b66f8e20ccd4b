#include "swarm/matchmaker.h"

#include <algorithm>
#include <utility>

#include "thinwire/swarm/round.h"

namespace thinwire::p2p {
namespace {

// How long an unused queue is kept.
constexpr Duration kQueueLifetime = std::chrono::minutes(30);

}  // namespace

class Matchmaker::MatchPass {
 public:
  MatchPass(Matchmaker& matchmaker, const std::string& key, WaitQueue& queue,
            const std::vector<PeerRecord>& peers)
      : matchmaker_(matchmaker), context_(matchmaker.context_), key_(key), queue_(queue) {
    for (const PeerRecord& peer : peers) peers_.emplace(peer.contact.id, &peer);
    const auto gone = [this](const Id& id) { return !peers_.contains(id); };
    std::erase_if(queue.round_counts, [&](const auto& entry) { return gone(entry.first); });
    std::erase_if(queue.skipped, gone);
  }

  void run() {
    remove_ineligible();
    std::map<std::string, Waiters> by_schema;
    for (Waiter& waiter : queue_.waiters) {
      by_schema[waiter.request.schema].push_back(&waiter);
      present_.insert(waiter.id());
    }
    for (const auto& [schema, waiters] : by_schema) {
      const auto& other =
          schema == by_schema.begin()->first ? *by_schema.rbegin() : *by_schema.begin();
      // A peer that is downloading may have an outdated schema, which must not fail the others.
      if (other.first != schema && !is_downloading(other.second[0]->id())) {
        for (Waiter* waiter : waiters)
          waiter->other_schema =
              cat(other.second[0]->request.member.contact.name(), " has ", other.first);
      }
      match(waiters);
    }
    queue_.waiters.remove_if([](const Waiter& waiter) { return waiter.responded; });
  }

 private:
  // Redirects all waiters if another peer is the coordinator. Otherwise responds to the waiters
  // that are gone, and to those whose version is behind.
  void remove_ineligible() {
    const auto coordinator = matchmaker_.peer_table_.coordinator();
    queue_.waiters.remove_if([&](const Waiter& waiter) {
      const bool listed =
          peers_.contains(waiter.id()) || now_ - waiter.arrived_at < context_.heartbeat_interval;
      if (coordinator && coordinator->id != context_.id()) {
        waiter.respond({.coordinator = coordinator});
      } else if (!listed || matchmaker_.rpc_.lost(waiter.id())) {
        waiter.respond.refuse("the coordinator has not heard from this peer");
      } else {
        return false;
      }
      return true;
    });

    std::optional<Version> best;
    for (const Waiter& waiter : queue_.waiters) best = std::max(best, waiter.request.version);
    for (const auto& [id, peer] : peers_) {
      const PeerProgress* const status = peer->progress_for(key_);
      // A waiter's request is newer than its peer record, so the record is ignored.
      if (status != nullptr && status->offers_state &&
          std::ranges::count(queue_.waiters, id, &Waiter::id) == 0)
        best = std::max(best, std::optional(status->progress.version));
    }
    queue_.waiters.remove_if([&](const Waiter& waiter) {
      const bool behind = waiter.request.version && waiter.request.version < best;
      if (behind) waiter.respond({});
      return behind;
    });
  }

  bool is_downloading(const Id& id) const {
    const auto found = peers_.find(id);
    const PeerProgress* const status =
        found == peers_.end() ? nullptr : found->second->progress_for(key_);
    return status != nullptr && status->progress.downloading;
  }

  // Returns the peers that a group should still wait for. A group in lockstep waits only for peers
  // that report progress under its key.
  std::vector<Id> absent_peers(bool lockstep) {
    std::vector<Id> ids;
    for (const auto& [id, peer] : peers_) {
      const PeerProgress* const status = peer->progress_for(key_);
      if (peer->kind == PeerKind::kAuxiliary || present_.contains(id)) continue;
      if (lockstep && status == nullptr) continue;
      if (lockstep && status->progress.downloading && !status->progress.waiting) continue;
      if (lockstep && status->catching_up) {
        queue_.skipped.erase(id);
        queue_.last_held = now_;
      }
      if (!queue_.skipped.contains(id)) ids.push_back(id);
    }
    return ids;
  }

  // The matchmaking time starts once `min_size` peers are waiting. Otherwise a peer that came very
  // early would form a group with the first of the others to arrive.
  bool deadline_passed(const Waiters& waiters, std::size_t min_size) const {
    if (waiters.size() < min_size) return false;
    const Waiter& last = *waiters[min_size - 1];
    return now_ >= std::max(last.arrived_at, queue_.last_held) + last.request.matchmaking_time ||
           std::ranges::any_of(waiters, [this](const Waiter* waiter) {
             return queue_.last_held < waiter->arrived_at &&
                    now_ >= waiter->arrived_at + waiter->request.max_wait;
           });
  }

  // Forms groups from waiters that have the same schema.
  void match(Waiters waiters) {
    const JoinRequest& first = waiters[0]->request;
    const std::vector<Id> missing = absent_peers(first.version.has_value());
    const bool trains_alone = first.min_size == 1 && first.schema == queue_.schema;
    if (waiters.size() == 1 && waiters[0]->other_schema && !trains_alone) {
      if (missing.empty() || deadline_passed(waiters, 1)) report_mismatch(*waiters[0]);
      return;
    }
    if (first.size) {
      regroup_survivors(waiters);
      match_by_bits(waiters, *first.size);
      if (!deadline_passed(waiters, first.min_size)) return;
      match_randomly(waiters, *first.size);
      if (waiters.size() >= first.min_size) form_group(waiters, /*reset_bits=*/true);
      return;
    }
    if (waiters.size() < first.min_size) return;
    if (!missing.empty() && !deadline_passed(waiters, first.min_size)) return;
    queue_.skipped.insert(missing.begin(), missing.end());
    waiters.resize(std::min(waiters.size(), RoundOptions::kMaxGroupSize));
    form_group(waiters);
  }

  static void report_mismatch(Waiter& waiter) {
    waiter.respond({.mismatch = cat("peers disagree: this one has ", waiter.request.schema,
                                    ", but ", *waiter.other_schema)});
    waiter.responded = true;
  }

  // Lets the survivors of a failed round retry together, as no peer will replace the lost member.
  void regroup_survivors(Waiters& waiters) {
    for (const Waiter* waiter : Waiters(waiters)) {
      if (waiter->responded || waiter->request.previous_members.empty()) continue;
      Waiters chosen;
      std::ranges::copy_if(waiters, std::back_inserter(chosen), [&](const Waiter* other) {
        return other->request.previous_members == waiter->request.previous_members;
      });
      const auto alive = [this](const Id& id) { return peers_.contains(id); };
      if (chosen.size() < waiter->request.min_size ||
          std::ssize(chosen) < std::ranges::count_if(waiter->request.previous_members, alive))
        continue;
      form_group(chosen);
      drop_responded(waiters);
    }
  }

  // Moshpit (Ryabinin et al., 2021): peers that had the same indices in their last groups form a
  // group, so former group members are separated. More peers mean that more bits are compared.
  void match_by_bits(Waiters& waiters, std::size_t size) {
    const std::uint64_t mask = std::bit_ceil(ceil_div(queue_.round_counts.size(), size)) - 1;
    std::map<std::uint64_t, Waiters> by_bits;
    Waiters newcomers;
    for (Waiter* waiter : waiters) {
      const auto& group_bits = waiter->request.group_bits;
      (group_bits ? by_bits[*group_bits & mask] : newcomers).push_back(waiter);
    }
    form_full_groups(newcomers, size);
    for (auto& [group_bits, same_bits] : by_bits) {
      form_full_groups(same_bits, size);
      if (same_bits.empty() || same_bits.size() + newcomers.size() < size) continue;
      same_bits.insert(same_bits.end(), newcomers.begin(), newcomers.end());
      form_full_groups(same_bits, size);
      drop_responded(newcomers);
    }
    drop_responded(waiters);
    if (waiters.size() >= size && !worth_waiting(waiters, size)) match_randomly(waiters, size);
  }

  // Whether peers that might have matching bits are still expected. Late peers are forgotten.
  bool worth_waiting(const Waiters& waiters, std::size_t size) {
    const std::uint64_t round = last_round(waiters);
    const auto expected = [&](const auto& entry) {
      return entry.second <= round && !present_.contains(entry.first);
    };
    if (now_ - waiters[size - 1]->arrived_at >= context_.heartbeat_interval)
      std::erase_if(queue_.round_counts, expected);
    return std::ranges::any_of(queue_.round_counts, expected);
  }

  std::uint64_t last_round(const Waiters& waiters) const {
    std::uint64_t round = 0;
    for (const Waiter* waiter : waiters) {
      const auto found = queue_.round_counts.find(waiter->id());
      if (found != queue_.round_counts.end()) round = std::max(round, found->second);
    }
    return round;
  }

  // Forms random groups and assigns new bits. Otherwise the last peers to arrive might only ever
  // meet each other.
  void match_randomly(Waiters& waiters, std::size_t size) {
    std::ranges::shuffle(waiters, context_.random);
    form_full_groups(waiters, size, /*reset_bits=*/true);
    std::ranges::sort(waiters, {}, &Waiter::arrived_at);
  }

  void form_full_groups(Waiters& waiters, std::size_t size, bool reset_bits = false) {
    while (waiters.size() >= size) {
      form_group({waiters.begin(), waiters.begin() + static_cast<std::ptrdiff_t>(size)},
                 reset_bits);
      drop_responded(waiters);
    }
  }

  static void drop_responded(Waiters& waiters) {
    std::erase_if(waiters, [](const Waiter* waiter) { return waiter->responded; });
  }

  void form_group(Waiters chosen, bool reset_bits = false) {
    std::ranges::shuffle(chosen, context_.random);
    RoundGroup group{context_.random()};
    for (const Waiter* waiter : chosen) group.members.push_back(waiter->request.member);
    const bool has_reducer = chosen.size() == 1 || add_auxiliaries(group);
    const std::uint64_t round = last_round(chosen);
    const int width = static_cast<int>(std::bit_width(chosen[0]->request.size.value_or(1) - 1));
    for (std::size_t index = 0; index < chosen.size(); ++index) {
      Waiter& waiter = *chosen[index];
      waiter.responded = true;
      if (waiter.request.size) queue_.round_counts[waiter.id()] = round + 1;
      if (has_reducer) {
        const std::uint64_t group_bits =
            waiter.request.group_bits.value_or(queue_.groups_formed) << width | index;
        waiter.respond({group, reset_bits ? context_.random() : group_bits});
      } else {
        waiter.respond.refuse(
            "no peer can reduce, as each is a client or has a bandwidth of 0: start one that the "
            "others can dial, with `thinwire peer`");
      }
    }
    ++queue_.groups_formed;
    queue_.schema = chosen[0]->request.schema;
  }

  // Adds auxiliary peers, at most as many as there are senders. Returns whether any member can
  // reduce.
  bool add_auxiliaries(RoundGroup& group) const {
    std::vector<Member> auxiliaries;
    for (const auto& [id, peer] : peers_) {
      if (peer->kind == PeerKind::kAuxiliary)
        auxiliaries.push_back({peer->contact, peer->bandwidth, true});
    }
    std::erase_if(auxiliaries, std::not_fn(&Member::can_reduce));
    std::ranges::sample(auxiliaries, std::back_inserter(group.members), std::ssize(group.members),
                        context_.random);
    if (std::ranges::any_of(group.members, &Member::can_reduce)) return true;
    // No member can reduce, so a full peer that is not in the group acts as an auxiliary.
    for (const auto& [id, peer] : peers_) {
      if (const Member idle{peer->contact, peer->bandwidth, true}; idle.can_reduce()) {
        group.members.push_back(idle);
        return true;
      }
    }
    return false;
  }

  Matchmaker& matchmaker_;
  PeerContext& context_;
  const std::string& key_;
  WaitQueue& queue_;
  const Duration now_ = context_.now();
  std::map<Id, const PeerRecord*> peers_;
  std::set<Id> present_;
};

Matchmaker::Matchmaker(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table)
    : context_(context), rpc_(rpc), peer_table_(peer_table) {
  rpc.serve<JoinRequest>(
      [this](JoinRequest request, const Buffer&, ResponderTo<JoinRequest> respond) {
        enqueue(std::move(request), std::move(respond));
      });
  rpc.serve<WithdrawRequest>(
      [this](const WithdrawRequest& request, const Buffer&, const auto& respond) {
        dequeue(request.key, request.peer);
        respond({});
      });
  rpc.add_loss_listener([this](const Id&, bool) { schedule_pass(); });
  context.post_every(context.tick, [this] { run_pass(); });
  context.post_every(kQueueLifetime, [this] {
    std::erase_if(queues_, [this](const auto& entry) {
      return !active_keys_.contains(entry.first) &&
             context_.now() - entry.second.last_used > kQueueLifetime;
    });
  });
}

void Matchmaker::enqueue(JoinRequest request, ResponderTo<JoinRequest> respond) {
  const Member& member = request.member;
  if (member.weight < 0 || member.auxiliary || member.bandwidth.bytes_per_second.value_or(0) < 0 ||
      member.note.size() > RoundOptions::kMaxNote || request.min_size == 0 || request.size == 0U ||
      request.size > RoundOptions::kMaxGroupSize) {
    throw DecodeError("the request to join is invalid");
  }
  dequeue(request.key, member.contact.id);
  active_keys_.insert(request.key);
  WaitQueue& queue = queues_[request.key];
  queue.last_used = context_.now();
  if (request.size) queue.round_counts.try_emplace(member.contact.id);
  queue.skipped.erase(member.contact.id);
  queue.waiters.push_back({std::move(request), std::move(respond), context_.now()});
  schedule_pass();
}

void Matchmaker::dequeue(const std::string& key, const Id& peer) {
  if (!active_keys_.contains(key)) return;
  queues_.at(key).waiters.remove_if([&](const Waiter& waiter) {
    if (waiter.id() == peer) waiter.respond.refuse("it was withdrawn");
    return waiter.id() == peer;
  });
}

void Matchmaker::schedule_pass() {
  if (!std::exchange(pass_scheduled_, true)) context_.post([this] { run_pass(); });
}

void Matchmaker::run_pass() {
  pass_scheduled_ = false;
  if (!open_ || active_keys_.empty()) return;
  const std::vector<PeerRecord> peers = peer_table_.local_peers();
  std::erase_if(active_keys_, [&](const std::string& key) {
    WaitQueue& queue = queues_.at(key);
    MatchPass(*this, key, queue, peers).run();
    return queue.waiters.empty();
  });
}

}  // namespace thinwire::p2p
