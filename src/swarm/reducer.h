#pragma once

// The reducer's side of an averaging round, and the vote that ends the round.
//
// The vote makes the survivors of a failure agree on whether the round happened. The *witnesses* of
// a round are its reducers, and further members if there are fewer than three reducers. Each sender
// tells every witness whether it has all its replies (commit) or has failed (abort). A witness
// gives its verdict once every sender has voted or is lost, and a sender applies the round unless a
// witness reports an abort. No peer needs the vote of a lost peer, so a loss at any moment leaves
// the others in agreement.

#include "swarm/rpc_endpoint.h"
#include "thinwire/core/tensor.h"

namespace thinwire::p2p {

/// A group member that is not auxiliary.
struct Sender {
  auto fields() { return std::tie(contact, weight); }

  Contact contact;
  double weight = 0;
};

/// Announces a round to a witness. The response is the witness's verdict: a refusal if the round is
/// aborted.
struct OpenRequest {
  static constexpr Method kMethod = Method::kOpen;
  auto fields() { return std::tie(round, sender, senders, differences); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;  ///< The caller's index in `senders`.
  std::vector<Sender> senders;
  bool differences = false;  ///< Whether the round uses `ReplyMode::kDifference`.

  struct Response {
    auto fields() { return std::tie(voters); }
    std::uint32_t voters = 0;  ///< The senders that voted to commit and are still alive.
  };
};

/// Sends one part to its reducer. The payload is the encoded part, or empty if the sender's weight
/// is 0. The response's payload is the encoded mean. In a round of differences, a sender with a
/// positive weight gets the mean minus its own part instead.
struct ReduceRequest {
  static constexpr Method kMethod = Method::kReduce;
  using Response = Empty;
  auto fields() { return std::tie(round, sender, part, reply_codec); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;
  std::uint32_t part = 0;
  std::string reply_codec;
};

/// A sender's vote: to abort if `abort_reason` is set, and otherwise to commit.
struct Vote {
  static constexpr Method kMethod = Method::kVote;
  using Response = Empty;
  auto fields() { return std::tie(round, sender, abort_reason); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;
  std::optional<std::string> abort_reason;
};

/// Acts as a reducer and a witness for the rounds of any group. The requests carry all that it
/// needs, so the local peer need not call `average` or know the tensors.
class Reducer {
 public:
  Reducer(PeerContext& context, RpcEndpoint& rpc);

 private:
  /// What this peer knows about one sender of a round.
  struct SenderState {
    Sender sender;
    std::optional<ResponderTo<OpenRequest>> respond;  ///< Set once the sender has opened the round.
    RpcEndpoint::WatchHandle watch;
    bool voted_commit = false;
    bool gone = false;
  };
  /// One sender's copy of a part.
  struct Input {
    Buffer payload;
    std::string reply_codec;
    ResponderTo<ReduceRequest> respond;
  };
  using Inputs = std::map<std::uint32_t, Input>;  ///< By the sender's index.
  struct Round {
    std::vector<SenderState> senders;  ///< Empty until an `OpenRequest`, which parts may overtake.
    bool differences = false;
    std::map<std::uint32_t, Inputs> parts;  ///< The parts that are not yet reduced.
    bool ended = false;
    std::optional<std::string> abort_reason;
    std::uint32_t voters = 0;
  };

  Round& find_or_add_round(std::uint64_t id);
  void on_open(const OpenRequest& request, const ResponderTo<OpenRequest>& respond);
  void add_senders(std::uint64_t id, Round& round, const std::vector<Sender>& senders);
  void on_peer_lost(const Id& peer);
  void on_part(const ReduceRequest& request, Buffer payload,
               const ResponderTo<ReduceRequest>& respond);
  void on_vote(const Vote& vote);
  void advance(std::uint64_t id);
  void try_reduce(std::uint64_t id, Round& round, std::uint32_t part);
  void reduce(const Round& round, const Inputs& inputs, std::uint64_t seed) const;
  void end_round(std::uint64_t id, std::optional<std::string> abort_reason);
  static void send_verdict(const Round& round, const ResponderTo<OpenRequest>& respond);

  PeerContext& context_;
  RpcEndpoint& rpc_;
  std::map<std::uint64_t, Round> rounds_;
};

}  // namespace thinwire::p2p
