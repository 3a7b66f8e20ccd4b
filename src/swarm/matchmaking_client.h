#pragma once

// The caller's side of matchmaking.

#include "swarm/matchmaker.h"

namespace thinwire::p2p {

/// Asks the coordinator for a group until it gets an answer. The client follows redirects, and
/// turns to the next coordinator if the current one is lost.
class MatchmakingClient : public std::enable_shared_from_this<MatchmakingClient> {
 public:
  using Callback = std::function<void(const JoinRequest::Response&)>;

  MatchmakingClient(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
                    JoinRequest request, Callback on_found);

  void start() { send_request(peer_table_.coordinator()); }
  /// Withdraws the request. The callback is not called afterwards.
  void cancel();
  /// The last obstacle to finding a group, or an empty string.
  const std::string& last_error() const { return last_error_; }

 private:
  void send_request(const std::optional<Contact>& coordinator);
  void on_reply(const ReplyTo<JoinRequest>& reply);
  void decline(const RoundGroup& group);
  void retry_later();

  PeerContext& context_;
  RpcEndpoint& rpc_;
  PeerTable& peer_table_;
  const Duration started_at_;
  JoinRequest request_;
  Callback on_found_;
  std::optional<Contact> coordinator_;  ///< Set while a request is in flight.
  std::string last_error_;
};

}  // namespace thinwire::p2p
