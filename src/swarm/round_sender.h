#pragma once

// The sender's side of an averaging round. reducer.h has the other side, and explains the vote.

#include <deque>

#include "swarm/matchmaker.h"
#include "swarm/reducer.h"
#include "swarm/round_plan.h"
#include "swarm/send_window.h"

namespace thinwire::p2p {

/// Runs one attempt at a round. It sends each part to the part's reducer, and keeps the replies
/// encoded until the vote has ended. It never writes to the tensors.
class RoundSender : public std::enable_shared_from_this<RoundSender> {
 public:
  struct Result {
    std::optional<std::string> failure;
    std::exception_ptr error;         ///< Set with `failure`, if trying again would not help.
    std::vector<Buffer> replies;      ///< By part.
    std::vector<std::size_t> shares;  ///< The number of values reduced, by member.
    std::vector<EncodedPart> encoded;
    std::uint64_t bytes_sent = 0;
    std::uint64_t bytes_received = 0;
    std::optional<double> bandwidth;  ///< In bytes per second, if there was enough traffic.
  };

  /// Throws if `group` is invalid: for example, if it lacks this peer or has no reducer.
  RoundSender(PeerContext& context, RpcEndpoint& rpc, const RoundPlan& plan,
              const RoundOptions& options, RoundGroup group, Streams streams,
              std::function<void(Result)> done);

  void start();
  /// Aborts the round. Afterwards the plan is no longer used, and `done` is not called.
  void cancel(const std::string& reason);

 private:
  /// The parts that remain to be sent to one reducer.
  struct Queue {
    std::deque<std::uint32_t> parts;
    std::size_t bytes_in_flight = 0;
  };

  void send_parts();
  void send(std::size_t reducer_index, std::uint32_t part_index);
  void on_reply(std::size_t reducer_index, std::uint32_t part_index, Duration sent_at,
                const ReplyTo<ReduceRequest>& reply);
  void on_verdict(const ReplyTo<OpenRequest>& reply);
  void vote(const std::optional<std::string>& abort_reason);
  void finish_if_decided();
  void fail(const std::string& reason, const std::exception_ptr& error = nullptr);
  /// Fails for good with the `CodecError` that is being handled.
  void fail_in_codec(const CodecError& error);
  void check_progress();
  void measure_bandwidth();

  PeerContext& context_;
  RpcEndpoint& rpc_;
  const RoundPlan& plan_;
  const RoundOptions& options_;
  const RoundGroup group_;
  Streams streams_;
  std::function<void(Result)> done_;  ///< Empty once the attempt has ended.

  const bool measuring_ = std::ranges::any_of(group_.members, &Member::needs_measurement);
  std::uint32_t own_index_ = 0;  ///< This peer's index in the group.
  TrafficClass traffic_class_ = TrafficClass::kControl;
  std::map<std::size_t, Queue> queues_;  ///< By the reducer's index in the group.
  SendWindow window_{measuring_};
  std::set<std::size_t> witnesses_;  ///< All reducers, and more if they are too few.
  bool send_scheduled_ = false;
  bool voted_ = false;
  std::size_t replies_ = 0;   ///< Replies received.
  std::size_t verdicts_ = 0;  ///< Witnesses that have responded or were lost.
  std::size_t voters_ = 0;    ///< The most commit votes that any witness has counted.

  Duration started_at_{};
  Duration last_progress_{};
  Transport::Counters traffic_at_start_;
  std::uint64_t last_total_bytes_ = 0;
  double best_upload_ = 0;
  double best_download_ = 0;
  Result result_;
};

}  // namespace thinwire::p2p
