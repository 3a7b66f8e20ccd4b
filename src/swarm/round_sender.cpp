#include "swarm/round_sender.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "swarm/shares.h"

namespace thinwire::p2p {
namespace {

// The bytes that each part counts for in the send window, besides its payload.
constexpr std::size_t kPartOverhead = 1024;
// A smaller round is not worth opening bulk connections.
constexpr std::size_t kMinBulkBytes = std::size_t{64} << 10;
constexpr std::size_t kMinWitnesses = 3;
// How long a sender waits for the witnesses' verdicts, in timeouts. See `check_progress`.
constexpr int kVerdictTimeoutFactor = 10;
constexpr std::uint64_t kMinMeasuredBytes = std::uint64_t{2} << 20;

}  // namespace

RoundSender::RoundSender(PeerContext& context, RpcEndpoint& rpc, const RoundPlan& plan,
                         const RoundOptions& options, RoundGroup group, Streams streams,
                         std::function<void(Result)> done)
    : context_(context),
      rpc_(rpc),
      plan_(plan),
      options_(options),
      group_(std::move(group)),
      streams_(std::move(streams)),
      done_(std::move(done)) {
  const std::vector<Member>& members = group_.members;
  while (members.at(own_index_).contact.id != context.id()) ++own_index_;

  std::vector<std::size_t> counts;
  std::size_t bytes = 0;
  for (const RoundPlan::TensorPart& part : plan.parts()) {
    counts.push_back(part.input.count());
    bytes += part.expected_bytes;
  }
  if (bytes >= kMinBulkBytes) traffic_class_ = TrafficClass::kBulk;
  result_.replies.resize(counts.size());
  result_.shares.resize(members.size());
  const std::vector<std::size_t> reducers = assign_reducers(counts, group_);
  for (std::uint32_t part_index = 0; part_index < reducers.size(); ++part_index) {
    queues_[reducers[part_index]].parts.push_back(part_index);
    result_.shares[reducers[part_index]] += counts[part_index];
    witnesses_.insert(reducers[part_index]);
  }
  for (std::size_t i = 0; i < members.size() && witnesses_.size() < kMinWitnesses; ++i) {
    if (members[i].contact.is_dialable()) witnesses_.insert(i);
  }
}

void RoundSender::start() {
  OpenRequest open{group_.id, own_index_, {}, options_.reply == ReplyMode::kDifference};
  for (const Member& member : group_.members) {
    if (!member.auxiliary) open.senders.push_back({member.contact, member.weight});
  }
  const auto done = std::bind_front(&RoundSender::on_verdict, shared_from_this());
  for (const std::size_t witness : witnesses_)
    rpc_.call(group_.members[witness].contact, open, done);
  started_at_ = last_progress_ = context_.now();
  traffic_at_start_ = rpc_.connections().traffic(TrafficClass::kBulk);
  check_progress();
  send_parts();
}

// Sends one part to each reducer and then yields to the event loop, so that encoding overlaps with
// transmission.
void RoundSender::send_parts() {
  send_scheduled_ = false;
  for (auto& [reducer_index, queue] : queues_) {
    if (!done_) return;
    if (queue.parts.empty() || queue.bytes_in_flight > window_.bytes() / queues_.size()) continue;
    const std::uint32_t part_index = queue.parts.front();
    queue.parts.pop_front();
    queue.bytes_in_flight += kPartOverhead + plan_.parts()[part_index].expected_bytes;
    try {
      send(reducer_index, part_index);
    } catch (const CodecError& error) {
      return fail_in_codec(error);
    } catch (const std::exception& error) {
      return fail(cat(context_.contact.name(), " cannot encode a part: ", error.what()));
    }
    send_scheduled_ = true;
  }
  if (send_scheduled_) context_.post([sender = shared_from_this()] { sender->send_parts(); });
}

void RoundSender::send(std::size_t reducer_index, std::uint32_t part_index) {
  const RoundPlan::TensorPart& part = plan_.parts()[part_index];
  Buffer payload;
  if (group_.members[own_index_].weight > 0) {
    // A part that this peer reduces itself stays exact, unless its codec has state: a residual must
    // advance in every round, whichever peer reduces the part.
    if (reducer_index == own_index_ && !part.codec.remembers()) {
      payload = encoded(part.input, Codec());
    } else {
      payload = plan_.encode(part, streams_, context_.random());
      // A reducer could report a failure of the codec only as text.
      if (part.codec.custom() != nullptr) RoundPlan::decode_as_trial(part, payload);
      result_.encoded.push_back(part.location);
    }
  }
  if (reducer_index != own_index_) result_.bytes_sent += payload.size();
  rpc_.call(group_.members[reducer_index].contact,
            ReduceRequest{group_.id, own_index_, part_index, part.reply_codec.name()},
            std::bind_front(&RoundSender::on_reply, shared_from_this(), reducer_index, part_index,
                            context_.now()),
            std::move(payload), traffic_class_);
}

void RoundSender::on_reply(std::size_t reducer_index, std::uint32_t part_index, Duration sent_at,
                           const ReplyTo<ReduceRequest>& reply) {
  if (!done_) return;
  const Contact& reducer = group_.members[reducer_index].contact;
  if (reply.lost) return fail(cat(reducer.name(), " was lost: ", *reply.failure));
  if (reply.failure) return fail(*reply.failure);
  const RoundPlan::TensorPart& part = plan_.parts()[part_index];
  try {
    RoundPlan::check_reply(part, reply.payload);
  } catch (const CodecError& error) {
    return fail_in_codec(error);
  } catch (const DecodeError& error) {
    return fail(cat(reducer.name(), " is at fault: ", error.what()));
  }
  result_.replies[part_index] = reply.payload;
  if (reducer_index != own_index_) result_.bytes_received += reply.payload.size();
  queues_.at(reducer_index).bytes_in_flight -= kPartOverhead + part.expected_bytes;
  last_progress_ = context_.now();
  if (reducer_index != own_index_ || queues_.size() == 1)
    window_.on_reply(part.expected_bytes, last_progress_ - sent_at);
  measure_bandwidth();
  if (++replies_ == result_.replies.size()) {
    vote(std::nullopt);
    return finish_if_decided();
  }
  if (!send_scheduled_) send_parts();
}

void RoundSender::on_verdict(const ReplyTo<OpenRequest>& reply) {
  if (!done_) return;
  if (reply.failure && !reply.lost) return fail(*reply.failure);
  ++verdicts_;
  voters_ = std::max<std::size_t>(voters_, reply.response.voters);
  finish_if_decided();
}

void RoundSender::vote(const std::optional<std::string>& abort_reason) {
  if (std::exchange(voted_, true)) return;
  for (const std::size_t witness : witnesses_)
    rpc_.call(group_.members[witness].contact, Vote{group_.id, own_index_, abort_reason});
}

void RoundSender::finish_if_decided() {
  if (!voted_ || verdicts_ < witnesses_.size()) return;
  if (voters_ == 0) return fail("every witness of the round was lost");
  if (voters_ < options_.quorum)
    return fail(cat("only ", voters_, " finished the round, and the quorum is ", options_.quorum));
  if (best_upload_ > 0 && best_download_ > 0)
    result_.bandwidth = std::min(best_upload_, best_download_);
  std::exchange(done_, {})(std::move(result_));
}

void RoundSender::fail(const std::string& reason, const std::exception_ptr& error) {
  vote(reason);
  result_.replies.clear();
  std::exchange(done_, {})({.failure = reason, .error = error});
}

void RoundSender::fail_in_codec(const CodecError& error) {
  fail(cat(context_.contact.name(), " gave up: ", error.what()), std::current_exception());
}

void RoundSender::cancel(const std::string& reason) {
  if (std::exchange(done_, {})) vote(cat(context_.contact.name(), " gave up: ", reason));
  result_.replies.clear();
}

// After voting, a sender cannot see the others' progress, and timing out could make its outcome
// differ from theirs. So it waits much longer then: the others' own timeouts should end the round
// well before.
void RoundSender::check_progress() {
  if (!done_) return;
  const Duration limit =
      voted_ ? kVerdictTimeoutFactor * std::max(options_.timeout, context_.heartbeat_timeout)
             : options_.timeout;
  const Transport::Counters bulk = rpc_.connections().traffic(TrafficClass::kBulk);
  const std::uint64_t total_bytes = bulk.sent + bulk.received;
  if (total_bytes - std::exchange(last_total_bytes_, total_bytes) > kPartOverhead)
    last_progress_ = context_.now();
  if (context_.now() - last_progress_ >= limit)
    return fail(cat("nothing moved for ", describe(limit)));
  context_.post_after(context_.heartbeat_interval, [weak = weak_from_this()] {
    if (const auto sender = weak.lock()) sender->check_progress();
  });
}

// Keeps the highest average rate since the start of the round. A fast peer reaches its full rate
// early, before it has to wait for slower peers. Unlike a rate over a short interval, this average
// is not inflated by a burst.
void RoundSender::measure_bandwidth() {
  if (!measuring_) return;
  const Transport::Counters bulk = rpc_.connections().traffic(TrafficClass::kBulk);
  const double seconds = std::chrono::duration<double>(context_.now() - started_at_).count();
  const auto update = [seconds](double& best, std::uint64_t bytes) {
    if (bytes >= kMinMeasuredBytes) best = std::max(best, static_cast<double>(bytes) / seconds);
  };
  update(best_upload_, bulk.sent - traffic_at_start_.sent);
  update(best_download_, bulk.received - traffic_at_start_.received);
}

}  // namespace thinwire::p2p
