#include "swarm/matchmaking_client.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "swarm/reducer.h"

namespace thinwire::p2p {

MatchmakingClient::MatchmakingClient(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
                                     JoinRequest request, Callback on_found)
    : context_(context),
      rpc_(rpc),
      peer_table_(peer_table),
      started_at_(context.now()),
      request_(std::move(request)),
      on_found_(std::move(on_found)) {}

void MatchmakingClient::cancel() {
  on_found_ = nullptr;
  if (coordinator_) rpc_.call(*coordinator_, WithdrawRequest{request_.key, context_.id()});
}

void MatchmakingClient::send_request(const std::optional<Contact>& coordinator) {
  if (!on_found_) return;
  if (!coordinator) {
    last_error_ =
        "this peer is a client, and is in touch with none that accepts connections. Start one with "
        "`thinwire peer`";
    return retry_later();
  }
  JoinRequest request = request_;
  request.member.contact = context_.contact;
  const Duration spent = context_.now() - started_at_;
  request.max_wait = std::max(request.max_wait - spent, Duration());
  // After a change of coordinator, the other peers need a moment to follow. A group without a fixed
  // size waits for all of them, so it keeps its full matchmaking time.
  if (request.size)
    request.matchmaking_time =
        std::max(request.matchmaking_time - spent,
                 std::min(request.matchmaking_time, context_.heartbeat_interval));
  coordinator_ = coordinator;
  rpc_.call(*coordinator, request,
            std::bind_front(&MatchmakingClient::on_reply, shared_from_this()));
}

void MatchmakingClient::on_reply(const ReplyTo<JoinRequest>& reply) {
  coordinator_.reset();
  if (!on_found_) {
    if (reply.response.group) decline(*reply.response.group);
  } else if (reply.lost) {
    start();
  } else if (reply.failure) {
    last_error_ = *reply.failure;
    retry_later();
  } else if (reply.response.coordinator) {
    // If this peer has just lost that coordinator, the peer that redirected it soon will too.
    const auto lost_at = rpc_.connections().lost_at(reply.response.coordinator->id);
    lost_at&& context_.now() - *lost_at < context_.heartbeat_timeout
        ? retry_later()
        : send_request(reply.response.coordinator);
  } else {
    std::exchange(on_found_, {})(reply.response);
  }
}

// Aborts the round of a group that formed after `cancel`. Its members would otherwise wait for this
// peer.
void MatchmakingClient::decline(const RoundGroup& group) {
  const Vote vote{group.id, 0, cat(context_.contact.name(), " had given up")};
  for (const Member& member : group.members) {
    if (member.contact.is_dialable()) rpc_.call(member.contact, vote);
  }
}

void MatchmakingClient::retry_later() {
  context_.post_after(context_.tick, [client = shared_from_this()] { client->start(); });
}

}  // namespace thinwire::p2p
