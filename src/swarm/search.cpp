#include "swarm/search.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "swarm/reducer.h"

namespace thinwire::p2p {

Search::Search(Self& self, Calls& calls, Roster& roster, Join join, Found found)
    : self_(self),
      calls_(calls),
      roster_(roster),
      begun_(self.now()),
      join_(std::move(join)),
      found_(std::move(found)) {}

void Search::cancel() {
  found_ = nullptr;
  if (host_) calls_.call(*host_, Withdraw{join_.key, self_.id()});
}

void Search::ask(const std::optional<Contact>& host) {
  if (!found_) return;
  if (!host) {
    trouble_ =
        "this peer is a client, and is in touch with none that accepts connections. Start one with "
        "`thinwire peer`";
    return retry_later();
  }
  Join join = join_;
  join.member.contact = self_.contact;
  const Duration spent = self_.now() - begun_;
  join.limit = std::max(join.limit - spent, Duration());
  // A new host needs a moment for the others to follow, and longer if it is to wait for them all.
  if (join.size)
    join.patience = std::max(join.patience - spent, std::min(join.patience, self_.beat));
  host_ = host;
  calls_.call(*host, join, std::bind_front(&Search::on_reply, shared_from_this()));
}

void Search::on_reply(const ReplyTo<Join>& reply) {
  host_.reset();
  if (!found_) {
    if (reply.answer.party) decline(*reply.answer.party);
  } else if (reply.lost) {
    start();
  } else if (reply.failure) {
    trouble_ = *reply.failure;
    retry_later();
  } else if (reply.answer.host) {
    // If it has just lost that one, the others are about to.
    const auto lost_at = calls_.wires().lost_at(reply.answer.host->id);
    lost_at&& self_.now() - *lost_at < self_.patience ? retry_later() : ask(reply.answer.host);
  } else {
    std::exchange(found_, {})(reply.answer);
  }
}

// The members of a group that formed after `cancel` would otherwise wait for this peer.
void Search::decline(const Party& party) {
  const Vote vote{party.id, 0, cat(self_.contact.name(), " had given up")};
  for (const Member& member : party.members) {
    if (member.contact.direct()) calls_.call(member.contact, vote);
  }
}

void Search::retry_later() {
  self_.after(self_.tick, [search = shared_from_this()] { search->start(); });
}

}  // namespace thinwire::p2p
