#include "swarm/averaging_op.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/random.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxAttempts = 10;
// The result is applied over several iterations of the event loop, so that heartbeats continue.
constexpr std::size_t kValuesPerIteration = std::size_t{4} << 20;
constexpr Duration kRemeasurePeriod = std::chrono::minutes(2);

template <class Exception>
std::exception_ptr make_error(const std::string& message) {
  return std::make_exception_ptr(Exception(message));
}

}  // namespace

AveragingOp::AveragingOp(PeerContext& context, RpcEndpoint& rpc, PeerTable& peer_table,
                         std::shared_ptr<const RoundPlan> plan, RoundOptions options,
                         KeyState key_state, Callback done)
    : context_(context),
      rpc_(rpc),
      peer_table_(peer_table),
      plan_(std::move(plan)),
      options_(std::move(options)),
      key_state_(std::move(key_state)),
      done_(std::move(done)),
      lap_start_(context.now()) {}

JoinRequest AveragingOp::make_request() const {
  const std::size_t size = options_.group_size.value_or(RoundOptions::kMaxGroupSize);
  const std::size_t min_size = std::max(std::min(options_.min_group_size, size), options_.quorum);
  const Bandwidth& bandwidth = peer_table_.own_record.bandwidth;
  JoinRequest request{
      .key = options_.key,
      .member = {.bandwidth = bandwidth,
                 .weight = weight(),
                 .finite = plan_->finite(),
                 .needs_measurement = context_.contact.is_dialable() && !bandwidth.declared() &&
                                      (!bandwidth.measured ||
                                       context_.now() - peer_table_.measured_at > kRemeasurePeriod),
                 .note = options_.note},
      .schema = cat(plan_->schema(), ", in groups of ", min_size, " to ", size,
                    options_.version ? " in lockstep" : ""),
      .version = options_.version,
      .size = options_.group_size,
      .min_size = static_cast<std::uint32_t>(min_size),
      .matchmaking_time = options_.matchmaking_time,
      .max_wait = options_.timeout - std::min(options_.timeout / 4, context_.heartbeat_interval),
      .group_bits = key_state_.group_bits,
  };
  if (!match_.group) return request;
  for (const Member& member : match_.group->members) {
    if (!member.auxiliary) request.previous_members.push_back(member.contact.id);
  }
  return request;
}

void AveragingOp::start_matchmaking() {
  if (!done_) return;
  matchmaking_ = std::make_shared<MatchmakingClient>(
      context_, rpc_, peer_table_, make_request(),
      std::bind_front(&AveragingOp::on_matched, shared_from_this()));
  matchmaking_->start();
  enforce_deadline(matchmaking_, context_.now() + options_.timeout);
}

// Waits in short steps, because a timer cannot be cancelled and matchmaking usually ends at once.
void AveragingOp::enforce_deadline(const std::weak_ptr<MatchmakingClient>& client,
                                   Duration deadline) {
  if (!matchmaking_ || client.lock() != matchmaking_) return;
  if (context_.now() < deadline) {
    return context_.post_after(std::min(deadline - context_.now(), context_.heartbeat_interval),
                               [=, weak = weak_from_this()] {
                                 if (const auto op = weak.lock())
                                   op->enforce_deadline(client, deadline);
                               });
  }
  std::string reason = matchmaking_->last_error();
  if (reason.empty())
    reason = cat("it takes ", make_request().min_size, " peers with the same key");
  if (!report_.failures.empty()) reason += cat(". Before that, ", report_.failures.back());
  matchmaking_->cancel();
  finish(make_error<TimeoutError>(
      cat("found no group in ", describe(options_.timeout), ": ", reason)));
}

void AveragingOp::on_matched(const JoinRequest::Response& response) {
  matchmaking_.reset();
  report_.search_time += lap();
  match_ = response;
  if (response.mismatch)
    return finish(make_error<MismatchError>(printable(*response.mismatch, 2000)));
  report_.behind = !response.group;
  streams_.rewind(key_state_.codec_state);
  const std::vector<Member> members = response.group.value_or(RoundGroup()).members;
  if (members.size() < 2 || plan_->parts().empty() ||
      std::ranges::none_of(members, [](const Member& member) { return member.weight > 0; })) {
    return on_exchanged({.replies = std::vector<Buffer>(plan_->parts().size()),
                         .shares = std::vector<std::size_t>(members.size())});
  }
  try {
    sender_ = std::make_shared<RoundSender>(
        context_, rpc_, *plan_, options_, *response.group, streams_,
        std::bind_front(&AveragingOp::on_exchanged, shared_from_this()));
  } catch (const std::exception& error) {
    return retry(cat("the coordinator made an invalid group: ", error.what()));
  }
  std::shared_ptr(sender_)->start();
}

void AveragingOp::on_exchanged(RoundSender::Result result) {
  sender_.reset();
  if (const auto& [round, error] = context_.reducer_failure;
      error && result.failure && round == match_.group->id)
    result.error = std::exchange(context_.reducer_failure, {}).second;
  if (result.error) return finish(result.error);
  if (result.failure) return retry(*result.failure);
  if (Bandwidth& bandwidth = peer_table_.own_record.bandwidth;
      result.bandwidth && !bandwidth.declared()) {
    bandwidth = {result.bandwidth, /*measured=*/true};
    peer_table_.measured_at = context_.now();
  }

  report_.encoded = std::move(result.encoded);
  report_.bytes_sent = result.bytes_sent;
  report_.bytes_received = result.bytes_received;
  report_.version = options_.version;
  if (match_.group) commit(*match_.group, result.shares);
  if (options_.keep_replies) report_.replies = result.replies;
  replies_ = std::move(result.replies);
  apply(kValuesPerIteration);
}

void AveragingOp::commit(const RoundGroup& group, const std::vector<std::size_t>& shares) {
  ++peer_table_.own_record.stats.rounds;
  key_state_ = {streams_.mark(), match_.group_bits};
  report_.id = group.id;
  double weight = 0;
  for (const Member& member : group.members) {
    report_.members.push_back({to_hex(member.contact.id), member.weight, member.finite,
                               member.auxiliary, shares[report_.members.size()], member.note});
    weight += member.weight;
  }
  if (auto& version = report_.version)
    *version = {version->work + weight, version->step + 1, random_word(version->lineage, group.id)};
}

void AveragingOp::retry(const std::string& reason) {
  report_.failed_time += lap();
  report_.failures.push_back(reason);
  const std::size_t attempts = report_.failures.size();
  if (attempts == kMaxAttempts)
    return finish(
        make_error<Error>(cat("the round failed ", attempts, " times, lastly as ", reason)));
  context_.post_after(static_cast<int>(attempts - 1) * context_.tick,
                      [op = shared_from_this()] { op->start_matchmaking(); });
}

void AveragingOp::apply(std::size_t max_values) {
  if (!done_) return;
  const bool differences = options_.reply == ReplyMode::kDifference && weight() > 0;
  try {
    for (std::size_t values = 0; parts_applied_ < replies_->size(); ++parts_applied_) {
      if (values >= max_values)
        return context_.post([op = shared_from_this()] { op->apply(kValuesPerIteration); });
      const RoundPlan::TensorPart& part = plan_->parts()[parts_applied_];
      plan_->apply(part, std::exchange((*replies_)[parts_applied_], {}), differences);
      values += part.input.count();
    }
    plan_->finish();
  } catch (const std::exception&) {  // Only a device error or a lack of memory can occur here.
    return finish(std::current_exception());
  }
  report_.exchange_time = lap();
  finish(nullptr);
}

void AveragingOp::cancel(const std::string& reason) {
  if (!done_) return;
  if (replies_) return apply(SIZE_MAX);
  if (matchmaking_) matchmaking_->cancel();
  if (sender_) sender_->cancel(reason);
  finish(make_error<Error>(reason));
}

void AveragingOp::finish(const std::exception_ptr& error) {
  matchmaking_.reset();
  sender_.reset();
  plan_.reset();
  std::exchange(done_, {})(std::move(report_), key_state_, error);
}

Duration AveragingOp::lap() {
  const Duration start = std::exchange(lap_start_, context_.now());
  return lap_start_ - start;
}

}  // namespace thinwire::p2p
