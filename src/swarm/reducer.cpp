#include "swarm/reducer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/maps.h"
#include "core/random.h"
#include "swarm/part_mean.h"

namespace thinwire::p2p {
namespace {

// How long a round's outcome is kept for late senders, in heartbeat timeouts.
constexpr int kForgetTimeoutFactor = 10;

}  // namespace

Reducer::Reducer(PeerContext& context, RpcEndpoint& rpc) : context_(context), rpc_(rpc) {
  rpc.serve<OpenRequest>([this](const OpenRequest& request, const Buffer&, const auto& respond) {
    on_open(request, respond);
  });
  rpc.serve<ReduceRequest>(std::bind_front(&Reducer::on_part, this));
  rpc.serve<Vote>([this](const Vote& vote, const Buffer&, const auto& respond) {
    on_vote(vote);
    respond({});
  });
  rpc.add_loss_listener([this](const Id& peer, bool left) {
    if (!left) on_peer_lost(peer);
  });
}

Reducer::Round& Reducer::find_or_add_round(std::uint64_t id) {
  const auto [entry, is_new] = rounds_.try_emplace(id);
  if (!is_new) return entry->second;
  // A sender that has not opened the round by this deadline counts as gone. It may be alive but
  // have missed the coordinator's response.
  context_.post_after(context_.heartbeat_timeout + context_.heartbeat_interval / 2, [this, id] {
    Round& round = rounds_.at(id);  // A round is erased long after this timer.
    if (round.ended) return;
    if (round.senders.empty()) return end_round(id, "nobody opened the round");
    for (SenderState& state : round.senders) state.gone |= !state.respond;
    advance(id);
  });
  return entry->second;
}

void Reducer::on_open(const OpenRequest& request, const ResponderTo<OpenRequest>& respond) {
  Round& current = find_or_add_round(request.round);
  if (current.ended) return send_verdict(current, respond);
  if (current.senders.empty()) {
    current.differences = request.differences;
    add_senders(request.round, current, request.senders);
  }
  if (request.sender >= current.senders.size() || current.senders[request.sender].respond)
    throw DecodeError("the sender has no place in the round");
  current.senders[request.sender].respond = respond;
  advance(request.round);
}

void Reducer::add_senders(std::uint64_t id, Round& round, const std::vector<Sender>& senders) {
  if (std::ranges::any_of(senders, [](const Sender& sender) { return sender.weight < 0; }))
    throw DecodeError("a weight is negative");
  for (const Sender& sender : senders) {
    const auto on_lost = [this, id, &round, index = round.senders.size()] {
      round.senders[index].gone = true;
      advance(id);
    };
    round.senders.push_back({.sender = sender, .watch = rpc_.watch(sender.contact, on_lost)});
  }
}

// A lost peer may reconnect so quickly that its watch does not fire, but its vote was lost with the
// connection.
void Reducer::on_peer_lost(const Id& peer) {
  for (auto& [id, round] : rounds_) {
    for (SenderState& state : round.senders) {
      if (state.sender.contact.id != peer || !state.respond) continue;
      state.gone = true;
      context_.post([this, round_id = id] { advance(round_id); });
    }
  }
}

void Reducer::on_part(const ReduceRequest& request, Buffer payload,
                      const ResponderTo<ReduceRequest>& respond) {
  Round& current = find_or_add_round(request.round);
  if (current.ended) return respond.refuse(current.abort_reason.value_or("the round is over"));
  const Input input{std::move(payload), request.reply_codec, respond};
  if (!current.parts[request.part].emplace(request.sender, input).second)
    throw DecodeError("a part came twice");
  try_reduce(request.round, current, request.part);
}

void Reducer::on_vote(const Vote& vote) {
  Round& current = find_or_add_round(vote.round);
  if (current.ended) return;
  if (vote.abort_reason) return end_round(vote.round, printable(*vote.abort_reason));
  current.senders.at(vote.sender).voted_commit = true;
  advance(vote.round);
}

// Reduces the parts that are ready, and ends the round if every sender has voted or is gone.
void Reducer::advance(std::uint64_t id) {
  Round& round = rounds_.at(id);
  for (const std::uint32_t part : keys_of(round.parts)) try_reduce(id, round, part);
  const auto done = [](const SenderState& state) { return state.voted_commit || state.gone; };
  if (!round.ended && std::ranges::all_of(round.senders, done)) end_round(id, std::nullopt);
}

void Reducer::try_reduce(std::uint64_t id, Round& round, std::uint32_t part) {
  if (round.senders.empty()) return;
  const Inputs& inputs = round.parts.at(part);
  bool ready = true;
  for (std::uint32_t index = 0; index < round.senders.size(); ++index) {
    const SenderState& state = round.senders[index];
    if (inputs.contains(index)) continue;
    if (state.gone && state.sender.weight > 0)
      return end_round(id,
                       cat(state.sender.contact.name(), " was lost before it had sent everything"));
    ready &= state.gone;
  }
  if (!ready) return;
  try {
    reduce(round, inputs, random_word(id, part));
    round.parts.erase(part);
  } catch (const std::exception& error) {
    if (dynamic_cast<const CodecError*>(&error) != nullptr)
      context_.reducer_failure = {id, std::current_exception()};
    end_round(id, cat(context_.contact.name(), " cannot reduce a part: ", error.what()));
  }
}

// Sums in the order of the members, so that the result does not depend on the order of arrival.
void Reducer::reduce(const Round& round, const Inputs& inputs, std::uint64_t seed) const {
  std::vector<PartMean::Term> terms;
  for (const auto& [index, input] : inputs) {
    const double weight = round.senders.at(index).sender.weight;
    if (weight > 0) terms.push_back({input.payload, weight});
  }
  PartMean mean(terms, round.differences);
  std::size_t term = 0;
  std::optional<Buffer> encoded_mean;
  for (const auto& [index, input] : inputs) {
    const Sender& sender = round.senders[index].sender;
    if (round.differences && sender.weight > 0) {
      const Codec codec = sender.contact.id == context_.id() ? Codec() : Codec(input.reply_codec);
      input.respond({}, mean.difference(term++, codec, random_word(seed, index)));
      continue;
    }
    if (!encoded_mean) encoded_mean = mean.encode(input.reply_codec, seed);
    input.respond({}, *encoded_mean);
  }
}

void Reducer::end_round(std::uint64_t id, std::optional<std::string> abort_reason) {
  Round& round = rounds_.at(id);
  round.ended = true;
  round.abort_reason = std::move(abort_reason);
  for (const SenderState& state : round.senders)
    round.voters += state.voted_commit && !state.gone ? 1 : 0;
  for (const SenderState& state : std::exchange(round.senders, {})) {
    if (state.respond) send_verdict(round, *state.respond);
  }
  for (const auto& [part, inputs] : std::exchange(round.parts, {})) {
    for (const auto& [index, input] : inputs)
      input.respond.refuse(round.abort_reason.value_or("the round is over"));
  }
  context_.post_after(kForgetTimeoutFactor * context_.heartbeat_timeout,
                      [this, id] { rounds_.erase(id); });
}

void Reducer::send_verdict(const Round& round, const ResponderTo<OpenRequest>& respond) {
  round.abort_reason ? respond.refuse(*round.abort_reason) : respond({round.voters});
}

}  // namespace thinwire::p2p
