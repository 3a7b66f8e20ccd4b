#pragma once

#include <deque>

#include "swarm/lobby.h"
#include "swarm/plan.h"
#include "swarm/reducer.h"
#include "swarm/window.h"

namespace thinwire::p2p {

/// A sender's side of one attempt at a round. It sends each part to its reducer, and keeps the
/// replies encoded until the vote is over. The tensors are only read.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  struct Result {
    std::optional<std::string> failure;
    std::vector<Buffer> replies;      ///< By piece.
    std::vector<std::size_t> shares;  ///< By member.
    std::vector<EncodedPart> encoded;
    std::uint64_t bytes_sent = 0;
    std::uint64_t bytes_received = 0;
    std::optional<double> bandwidth;  ///< If there was enough traffic to tell.
  };

  /// Throws for a party that is of no use.
  Exchange(Self& self, Calls& calls, const Plan& plan, const RoundOptions& options, Party party,
           Streams streams, std::function<void(Result)> done);

  void start();
  /// It lets go of the plan, and `done` is not called.
  void cancel(const std::string& why);

 private:
  // What goes to one reducer.
  struct Queue {
    std::deque<std::uint32_t> pieces;
    std::size_t unanswered_bytes = 0;
  };

  void pump();
  void send(std::size_t owner, std::uint32_t number);
  void on_reply(std::size_t owner, std::uint32_t number, Duration sent,
                const ReplyTo<Reduce>& reply);
  void on_verdict(const ReplyTo<Open>& reply);
  void vote(const std::optional<std::string>& objection);
  void conclude();
  void fail(const std::string& why);
  void watch_progress();
  void measure();

  Self& self_;
  Calls& calls_;
  const Plan& plan_;
  const RoundOptions& options_;
  const Party party_;
  Streams streams_;
  std::function<void(Result)> done_;  // Empty once it has ended.

  const bool measuring_ = std::ranges::any_of(party_.members, &Member::unmeasured);
  std::uint32_t place_ = 0;
  Lane lane_ = Lane::kControl;
  std::map<std::size_t, Queue> queues_;  // By owner.
  Window window_{measuring_};
  std::set<std::size_t> witnesses_;
  bool pumping_ = false;
  bool voted_ = false;
  std::size_t replies_ = 0;
  std::size_t verdicts_ = 0;
  std::size_t voters_ = 0;

  Duration begun_{};
  Duration last_progress_{};
  Transport::Counters at_start_;
  std::uint64_t odometer_ = 0;
  double best_up_ = 0;
  double best_down_ = 0;
  Result result_;
};

}  // namespace thinwire::p2p
