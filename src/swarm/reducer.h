#pragma once

// A round ends by a vote, so that those who survive it agree on whether it happened. Each sender
// tells every *witness* whether it has all its replies. A witness answers once it has heard from
// each sender or lost it, and a sender applies the round unless a witness objects. As a lost peer's
// vote is needed by nobody, its loss at any moment leaves the others of one mind.

#include "swarm/calls.h"
#include "thinwire/core/tensor.h"

namespace thinwire::p2p {

struct Sender {
  auto fields() { return std::tie(contact, weight); }

  Contact contact;
  double weight = 0;
};

/// Tells a witness of a round. The answer is its verdict, and an objection is a refusal.
struct Open {
  static constexpr Method kMethod = Method::kOpen;
  auto fields() { return std::tie(round, sender, senders, differences); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;
  std::vector<Sender> senders;
  bool differences = false;

  struct Answer {
    auto fields() { return std::tie(voters); }
    std::uint32_t voters = 0;  ///< Those with all their replies that are still there.
  };
};

/// The body is an encoded part, or empty from a sender without weight. That of the answer is the
/// mean, or in a round of differences and for a sender with weight, the mean less its part.
struct Reduce {
  static constexpr Method kMethod = Method::kReduce;
  using Answer = Nothing;
  auto fields() { return std::tie(round, sender, part, reply_codec); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;
  std::uint32_t part = 0;
  std::string reply_codec;
};

struct Vote {
  static constexpr Method kMethod = Method::kVote;
  using Answer = Nothing;
  auto fields() { return std::tie(round, sender, objection); }

  std::uint64_t round = 0;
  std::uint32_t sender = 0;
  std::optional<std::string> objection;
};

/// Serves the rounds of any group, as a witness and for any parts that it is sent. It needs no call
/// of its own peer, and no knowledge of the tensors.
class Reducer {
 public:
  Reducer(Self& self, Calls& calls);

 private:
  struct Seat {
    Sender sender;
    std::optional<ResponderTo<Open>> respond;
    Calls::Watch watch;
    bool complete = false;
    bool gone = false;
  };
  struct Input {
    Buffer body;
    std::string reply_codec;
    ResponderTo<Reduce> respond;
  };
  using Inputs = std::map<std::uint32_t, Input>;  // By sender.
  struct Round {
    std::vector<Seat> seats;  // Parts may overtake the news of their round.
    bool differences = false;
    std::map<std::uint32_t, Inputs> parts;
    bool ended = false;
    std::optional<std::string> objection;
    std::uint32_t voters = 0;
  };

  Round& round(std::uint64_t id);
  void open(const Open& asked, const ResponderTo<Open>& respond);
  void seat(std::uint64_t id, Round& round, const std::vector<Sender>& senders);
  void unseat(const Id& peer);
  void take(const Reduce& asked, Buffer body, const ResponderTo<Reduce>& respond);
  void count(const Vote& vote);
  void advance(std::uint64_t id);
  void try_part(std::uint64_t id, Round& round, std::uint32_t part);
  void reduce(const Round& round, const Inputs& inputs, std::uint64_t seed) const;
  void end(std::uint64_t id, std::optional<std::string> objection);
  static void answer(const Round& round, const ResponderTo<Open>& respond);

  Self& self_;
  Calls& calls_;
  std::map<std::uint64_t, Round> rounds_;
};

}  // namespace thinwire::p2p
