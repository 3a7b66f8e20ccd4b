#include "swarm/reducer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/random.h"
#include "swarm/part_mean.h"

namespace thinwire::p2p {
namespace {

// How long the outcome of a round is kept for those who come late.
constexpr int kPatienceToForget = 10;

}  // namespace

Reducer::Reducer(Self& self, Calls& calls) : self_(self), calls_(calls) {
  calls.serve<Open>(
      [this](const Open& asked, const Buffer&, const auto& respond) { open(asked, respond); });
  calls.serve<Reduce>(std::bind_front(&Reducer::take, this));
  calls.serve<Vote>([this](const Vote& vote, const Buffer&, const auto& respond) {
    count(vote);
    respond({});
  });
  calls.when_lost([this](const Id& peer, bool left) {
    if (!left) unseat(peer);
  });
}

Reducer::Round& Reducer::round(std::uint64_t id) {
  const auto [entry, is_new] = rounds_.try_emplace(id);
  if (!is_new) return entry->second;
  // A sender that has not come by then may be alive, and have missed the host's answer.
  self_.after(self_.patience + self_.beat / 2, [this, id] {
    Round& round = rounds_.at(id);  // A round is erased long after this timer.
    if (round.ended) return;
    if (round.seats.empty()) return end(id, "nobody opened the round");
    for (Seat& seat : round.seats) seat.gone |= !seat.respond;
    advance(id);
  });
  return entry->second;
}

void Reducer::open(const Open& asked, const ResponderTo<Open>& respond) {
  Round& opened = round(asked.round);
  if (opened.ended) return answer(opened, respond);
  if (opened.seats.empty()) {
    opened.differences = asked.differences;
    seat(asked.round, opened, asked.senders);
  }
  if (asked.sender >= opened.seats.size() || opened.seats[asked.sender].respond)
    throw DecodeError("the sender has no place in the round");
  opened.seats[asked.sender].respond = respond;
  advance(asked.round);
}

void Reducer::seat(std::uint64_t id, Round& round, const std::vector<Sender>& senders) {
  if (std::ranges::any_of(senders, [](const Sender& it) { return it.weight < 0; }))
    throw DecodeError("a weight is negative");
  for (const Sender& sender : senders) {
    const auto on_lost = [this, id, &round, place = round.seats.size()] {
      round.seats[place].gone = true;
      advance(id);
    };
    round.seats.push_back({.sender = sender, .watch = calls_.watch(sender.contact, on_lost)});
  }
}

// It may be back at once, and so pass any watch, but its vote has gone with its connection.
void Reducer::unseat(const Id& peer) {
  for (auto& [id, round] : rounds_) {
    for (Seat& seat : round.seats) {
      if (seat.sender.contact.id != peer || !seat.respond) continue;
      seat.gone = true;
      self_.soon([this, number = id] { advance(number); });
    }
  }
}

void Reducer::take(const Reduce& asked, Buffer body, const ResponderTo<Reduce>& respond) {
  Round& taking = round(asked.round);
  if (taking.ended) return respond.refuse(taking.objection.value_or("the round is over"));
  const Input input{std::move(body), asked.reply_codec, respond};
  if (!taking.parts[asked.part].emplace(asked.sender, input).second)
    throw DecodeError("a part came twice");
  try_part(asked.round, taking, asked.part);
}

void Reducer::count(const Vote& vote) {
  Round& voting = round(vote.round);
  if (voting.ended) return;
  if (vote.objection) return end(vote.round, printable(*vote.objection));
  voting.seats.at(vote.sender).complete = true;
  advance(vote.round);
}

void Reducer::advance(std::uint64_t id) {
  Round& round = rounds_.at(id);
  std::vector<std::uint32_t> waiting;
  for (const auto& [part, inputs] : round.parts) waiting.push_back(part);
  for (const std::uint32_t part : waiting) try_part(id, round, part);
  const auto done = [](const Seat& seat) { return seat.complete || seat.gone; };
  if (!round.ended && std::ranges::all_of(round.seats, done)) end(id, std::nullopt);
}

void Reducer::try_part(std::uint64_t id, Round& round, std::uint32_t part) {
  if (round.seats.empty()) return;
  const Inputs& inputs = round.parts.at(part);
  bool ready = true;
  for (std::uint32_t place = 0; place < round.seats.size(); ++place) {
    const Seat& seat = round.seats[place];
    if (inputs.contains(place)) continue;
    if (seat.gone && seat.sender.weight > 0)
      return end(id, cat(seat.sender.contact.name(), " was lost before it had sent everything"));
    ready &= seat.gone;
  }
  if (!ready) return;
  try {
    reduce(round, inputs, random_word(id, part));
    round.parts.erase(part);
  } catch (const std::exception& error) {
    end(id, cat(self_.contact.name(), " cannot reduce a part: ", error.what()));
  }
}

// In the members' order, whichever came first.
void Reducer::reduce(const Round& round, const Inputs& inputs, std::uint64_t seed) const {
  std::vector<PartMean::Term> terms;
  for (const auto& [place, input] : inputs) {
    const double weight = round.seats.at(place).sender.weight;
    if (weight > 0) terms.push_back({input.body, weight});
  }
  PartMean mean(terms, round.differences);
  std::size_t term = 0;
  std::optional<Buffer> common;
  for (const auto& [place, input] : inputs) {
    const Sender& sender = round.seats[place].sender;
    if (round.differences && sender.weight > 0) {
      const Codec codec = sender.contact.id == self_.id() ? Codec() : Codec(input.reply_codec);
      input.respond({}, mean.difference(term++, codec, random_word(seed, place)));
      continue;
    }
    if (!common) common = mean.encode(input.reply_codec, seed);
    input.respond({}, *common);
  }
}

void Reducer::end(std::uint64_t id, std::optional<std::string> objection) {
  Round& round = rounds_.at(id);
  round.ended = true;
  round.objection = std::move(objection);
  for (const Seat& seat : round.seats) round.voters += seat.complete && !seat.gone ? 1 : 0;
  for (const Seat& seat : std::exchange(round.seats, {})) {
    if (seat.respond) answer(round, *seat.respond);
  }
  for (const auto& [part, inputs] : std::exchange(round.parts, {})) {
    for (const auto& [place, input] : inputs)
      input.respond.refuse(round.objection.value_or("the round is over"));
  }
  self_.after(kPatienceToForget * self_.patience, [this, id] { rounds_.erase(id); });
}

void Reducer::answer(const Round& round, const ResponderTo<Open>& respond) {
  round.objection ? respond.refuse(*round.objection) : respond({round.voters});
}

}  // namespace thinwire::p2p
