#pragma once

// One call of `Swarm::average`, from matchmaking to writing the result.

#include "swarm/matchmaking_client.h"
#include "swarm/round_sender.h"

namespace thinwire::p2p {

/// The state that one call passes to the next call with the same key.
struct KeyState {
  Streams::Mark codec_state;                ///< Such as the residuals of error feedback.
  std::optional<std::uint64_t> group_bits;  ///< See `JoinRequest::group_bits`.
};

/// Repeats matchmaking and the all-reduce until a round commits, and then applies the result.
class AveragingOp : public std::enable_shared_from_this<AveragingOp> {
 public:
  /// After an error, the tensors and the key state are unchanged.
  using Callback =
      std::function<void(RoundReport, const KeyState&, const std::exception_ptr& error)>;

  AveragingOp(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
              std::shared_ptr<const RoundPlan> plan, RoundOptions options, KeyState key_state,
              Callback done);

  void start_matchmaking();
  /// Ends the operation before returning. A round that has committed is applied in full.
  void cancel(const std::string& reason);

 private:
  double weight() const { return plan_->finite() ? options_.weight : 0; }
  JoinRequest make_request() const;
  void on_matched(const JoinRequest::Response& response);
  void on_exchanged(RoundSender::Result result);
  void retry(const std::string& reason);
  void commit(const RoundGroup& group, const std::vector<std::size_t>& shares);
  /// Writes about `max_values` values of the result, and schedules the rest for later.
  void apply(std::size_t max_values);
  void enforce_deadline(const std::weak_ptr<MatchmakingClient>& client, Duration deadline);
  void finish(const std::exception_ptr& error);
  /// Returns the time since the previous call, or since construction.
  Duration lap();

  PeerContext& context_;
  RpcEndpoint& rpc_;
  PeerTable& peer_table_;
  std::shared_ptr<const RoundPlan> plan_;
  const RoundOptions options_;
  KeyState key_state_;
  Callback done_;

  std::shared_ptr<MatchmakingClient> matchmaking_;
  std::shared_ptr<RoundSender> sender_;
  JoinRequest::Response match_;                 ///< The coordinator's latest response.
  Streams streams_;                             ///< The codec state of the current attempt.
  std::optional<std::vector<Buffer>> replies_;  ///< Set once the round has committed.
  std::size_t parts_applied_ = 0;
  Duration lap_start_;
  RoundReport report_;
};

}  // namespace thinwire::p2p
