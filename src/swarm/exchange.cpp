#include "swarm/exchange.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "swarm/shares.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kCostOfPart = 1024;
// A round smaller than this is not worth connections of its own.
constexpr std::size_t kSmallestBulk = std::size_t{64} << 10;
constexpr std::size_t kFewestWitnesses = 3;
constexpr int kLastResort = 10;
constexpr std::uint64_t kEnoughToMeasure = std::uint64_t{2} << 20;

}  // namespace

Exchange::Exchange(Self& self, Calls& calls, const Plan& plan, const RoundOptions& options,
                   Party party, Streams streams, std::function<void(Result)> done)
    : self_(self),
      calls_(calls),
      plan_(plan),
      options_(options),
      party_(std::move(party)),
      streams_(std::move(streams)),
      done_(std::move(done)) {
  const std::vector<Member>& members = party_.members;
  while (members.at(place_).contact.id != self.id()) ++place_;

  std::vector<std::size_t> counts;
  std::size_t bytes = 0;
  for (const Plan::Piece& piece : plan.pieces()) {
    counts.push_back(piece.input.count());
    bytes += piece.usual_bytes;
  }
  if (bytes >= kSmallestBulk) lane_ = Lane::kBulk;
  result_.replies.resize(counts.size());
  result_.shares.resize(members.size());
  const std::vector<std::size_t> owners = owners_of(counts, party_);
  for (std::uint32_t number = 0; number < owners.size(); ++number) {
    queues_[owners[number]].pieces.push_back(number);
    result_.shares[owners[number]] += counts[number];
    witnesses_.insert(owners[number]);
  }
  for (std::size_t i = 0; i < members.size() && witnesses_.size() < kFewestWitnesses; ++i) {
    if (members[i].contact.direct()) witnesses_.insert(i);
  }
}

void Exchange::start() {
  Open open{party_.id, place_, {}, options_.reply == ReplyMode::kDifference};
  for (const Member& member : party_.members) {
    if (!member.auxiliary) open.senders.push_back({member.contact, member.weight});
  }
  const auto done = std::bind_front(&Exchange::on_verdict, shared_from_this());
  for (const std::size_t witness : witnesses_)
    calls_.call(party_.members[witness].contact, open, done);
  begun_ = last_progress_ = self_.now();
  at_start_ = calls_.wires().traffic(Lane::kBulk);
  watch_progress();
  pump();
}

// A part for each reducer, and then the loop gets a turn, so that coding and the wire overlap.
void Exchange::pump() {
  pumping_ = false;
  for (auto& [owner, queue] : queues_) {
    if (!done_) return;
    if (queue.pieces.empty() || queue.unanswered_bytes > window_.bytes() / queues_.size()) continue;
    const std::uint32_t number = queue.pieces.front();
    queue.pieces.pop_front();
    queue.unanswered_bytes += kCostOfPart + plan_.pieces()[number].usual_bytes;
    try {
      send(owner, number);
    } catch (const std::exception& error) {
      return fail(cat(self_.contact.name(), " cannot encode a part: ", error.what()));
    }
    pumping_ = true;
  }
  if (pumping_) self_.soon([exchange = shared_from_this()] { exchange->pump(); });
}

void Exchange::send(std::size_t owner, std::uint32_t number) {
  const Plan::Piece& piece = plan_.pieces()[number];
  Buffer body;
  if (party_.members[place_].weight > 0) {
    // A residual must move on in every round, whoever reduces its part.
    if (owner == place_ && !piece.codec.remembers()) {
      body = encoded(piece.input, Codec());
    } else {
      body = plan_.encode(piece, streams_, self_.random());
      result_.encoded.push_back(piece.place);
    }
  }
  if (owner != place_) result_.bytes_sent += body.size();
  calls_.call(party_.members[owner].contact,
              Reduce{party_.id, place_, number, piece.reply_codec.name()},
              std::bind_front(&Exchange::on_reply, shared_from_this(), owner, number, self_.now()),
              std::move(body), lane_);
}

void Exchange::on_reply(std::size_t owner, std::uint32_t number, Duration sent,
                        const ReplyTo<Reduce>& reply) {
  if (!done_) return;
  const Contact& reducer = party_.members[owner].contact;
  if (reply.lost) return fail(cat(reducer.name(), " was lost: ", *reply.failure));
  if (reply.failure) return fail(*reply.failure);
  const Plan::Piece& piece = plan_.pieces()[number];
  try {
    Plan::check_reply(piece, reply.body);
  } catch (const DecodeError& error) {
    return fail(cat(reducer.name(), " is at fault: ", error.what()));
  }
  result_.replies[number] = reply.body;
  if (owner != place_) result_.bytes_received += reply.body.size();
  queues_.at(owner).unanswered_bytes -= kCostOfPart + piece.usual_bytes;
  last_progress_ = self_.now();
  if (owner != place_ || queues_.size() == 1)
    window_.on_reply(piece.usual_bytes, last_progress_ - sent);
  measure();
  if (++replies_ == result_.replies.size()) {
    vote(std::nullopt);
    return conclude();
  }
  if (!pumping_) pump();
}

void Exchange::on_verdict(const ReplyTo<Open>& reply) {
  if (!done_) return;
  if (reply.failure && !reply.lost) return fail(*reply.failure);
  ++verdicts_;
  voters_ = std::max<std::size_t>(voters_, reply.answer.voters);
  conclude();
}

void Exchange::vote(const std::optional<std::string>& objection) {
  if (std::exchange(voted_, true)) return;
  for (const std::size_t witness : witnesses_)
    calls_.call(party_.members[witness].contact, Vote{party_.id, place_, objection});
}

void Exchange::conclude() {
  if (!voted_ || verdicts_ < witnesses_.size()) return;
  if (voters_ == 0) return fail("every witness of the round was lost");
  if (voters_ < options_.quorum)
    return fail(cat("only ", voters_, " saw it through, and the quorum is ", options_.quorum));
  if (best_up_ > 0 && best_down_ > 0) result_.bandwidth = std::min(best_up_, best_down_);
  std::exchange(done_, {})(std::move(result_));
}

void Exchange::fail(const std::string& why) {
  vote(why);
  result_.replies.clear();
  std::exchange(done_, {})({.failure = why});
}

void Exchange::cancel(const std::string& why) {
  if (std::exchange(done_, {})) vote(cat(self_.contact.name(), " gave up: ", why));
  result_.replies.clear();
}

// Once it has voted, it cannot see the others' progress, and giving up would leave it at odds with
// them. Their own limits should end its wait long before its last resort.
void Exchange::watch_progress() {
  if (!done_) return;
  const Duration limit =
      voted_ ? kLastResort * std::max(options_.timeout, self_.patience) : options_.timeout;
  const Transport::Counters bulk = calls_.wires().traffic(Lane::kBulk);
  const std::uint64_t odometer = bulk.sent + bulk.received;
  if (odometer - std::exchange(odometer_, odometer) > kCostOfPart) last_progress_ = self_.now();
  if (self_.now() - last_progress_ >= limit)
    return fail(cat("nothing moved for ", describe(limit)));
  self_.after(self_.beat, [weak = weak_from_this()] {
    if (const auto exchange = weak.lock()) exchange->watch_progress();
  });
}

// The best mean rate since the start. Early on, before it has to wait for slower peers, a fast one
// shows what it can do. Unlike a rate over a short time, this one cannot be fooled by a burst.
void Exchange::measure() {
  if (!measuring_) return;
  const Transport::Counters bulk = calls_.wires().traffic(Lane::kBulk);
  const double seconds = std::chrono::duration<double>(self_.now() - begun_).count();
  const auto note = [seconds](double& best, std::uint64_t bytes) {
    if (bytes >= kEnoughToMeasure) best = std::max(best, static_cast<double>(bytes) / seconds);
  };
  note(best_up_, bulk.sent - at_start_.sent);
  note(best_down_, bulk.received - at_start_.received);
}

}  // namespace thinwire::p2p
