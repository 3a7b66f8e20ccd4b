#include "swarm/averaging.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/random.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMostAttempts = 10;
// Heartbeats go on between turns.
constexpr std::size_t kValuesPerTurn = std::size_t{4} << 20;
constexpr Duration kRemeasure = std::chrono::minutes(2);

template <class Failure>
std::exception_ptr failure(const std::string& message) {
  return std::make_exception_ptr(Failure(message));
}

}  // namespace

Averaging::Averaging(Self& self, Calls& calls, Roster& roster, std::shared_ptr<const Plan> plan,
                     RoundOptions options, Memory memory, Done done)
    : self_(self),
      calls_(calls),
      roster_(roster),
      plan_(std::move(plan)),
      options_(std::move(options)),
      memory_(std::move(memory)),
      done_(std::move(done)),
      lap_start_(self.now()) {}

Join Averaging::request() const {
  const std::size_t size = options_.group_size.value_or(RoundOptions::kMaxGroupSize);
  const std::size_t smallest = std::max(std::min(options_.min_group_size, size), options_.quorum);
  const Bandwidth& bandwidth = roster_.card.bandwidth;
  Join join{
      .key = options_.key,
      .member = {.bandwidth = bandwidth,
                 .weight = weight(),
                 .finite = plan_->finite(),
                 .unmeasured =
                     self_.contact.direct() && !bandwidth.declared() &&
                     (!bandwidth.measured || self_.now() - roster_.measured_at > kRemeasure),
                 .note = options_.note},
      .terms = cat(plan_->terms(), ", in groups of ", smallest, " to ", size,
                   options_.version ? " in lockstep" : ""),
      .version = options_.version,
      .size = options_.group_size,
      .smallest = static_cast<std::uint32_t>(smallest),
      .patience = options_.matchmaking_time,
      .limit = options_.timeout - std::min(options_.timeout / 4, self_.beat),
      .bits = memory_.bits,
  };
  if (!found_.party) return join;
  for (const Member& member : found_.party->members) {
    if (!member.auxiliary) join.partners.push_back(member.contact.id);
  }
  return join;
}

void Averaging::search() {
  if (!done_) return;
  search_ = std::make_shared<Search>(self_, calls_, roster_, request(),
                                     std::bind_front(&Averaging::on_found, shared_from_this()));
  search_->start();
  give_up_at(search_, self_.now() + options_.timeout);
}

// In short steps, as a timer cannot be called off and most searches end at once.
void Averaging::give_up_at(const std::weak_ptr<Search>& search, Duration deadline) {
  if (!search_ || search.lock() != search_) return;
  if (self_.now() < deadline) {
    return self_.after(std::min(deadline - self_.now(), self_.beat), [=, weak = weak_from_this()] {
      if (const auto averaging = weak.lock()) averaging->give_up_at(search, deadline);
    });
  }
  std::string why = search_->trouble();
  if (why.empty()) why = cat("it takes ", request().smallest, " peers with the same key");
  if (!report_.failures.empty()) why += cat(". Before that, ", report_.failures.back());
  search_->cancel();
  finish(failure<TimeoutError>(cat("found no group in ", describe(options_.timeout), ": ", why)));
}

void Averaging::on_found(const Join::Answer& answer) {
  search_.reset();
  report_.search_time += lap();
  found_ = answer;
  if (answer.mismatch) return finish(failure<MismatchError>(printable(*answer.mismatch, 2000)));
  report_.behind = !answer.party;
  streams_.rewind(memory_.codec_state);
  const std::vector<Member> members = answer.party.value_or(Party()).members;
  if (members.size() < 2 || plan_->pieces().empty() ||
      std::ranges::none_of(members, [](const Member& member) { return member.weight > 0; })) {
    return on_exchanged({.replies = std::vector<Buffer>(plan_->pieces().size()),
                         .shares = std::vector<std::size_t>(members.size())});
  }
  try {
    exchange_ =
        std::make_shared<Exchange>(self_, calls_, *plan_, options_, *answer.party, streams_,
                                   std::bind_front(&Averaging::on_exchanged, shared_from_this()));
  } catch (const std::exception& error) {
    return retry(cat("the host made an invalid group: ", error.what()));
  }
  std::shared_ptr(exchange_)->start();
}

void Averaging::on_exchanged(Exchange::Result result) {
  exchange_.reset();
  if (result.failure) return retry(*result.failure);
  if (Bandwidth& own = roster_.card.bandwidth; result.bandwidth && !own.declared()) {
    own = {result.bandwidth, /*measured=*/true};
    roster_.measured_at = self_.now();
  }

  report_.encoded = std::move(result.encoded);
  report_.bytes_sent = result.bytes_sent;
  report_.bytes_received = result.bytes_received;
  report_.version = options_.version;
  if (found_.party) record(*found_.party, result.shares);
  if (options_.keep_replies) report_.replies = result.replies;
  replies_ = std::move(result.replies);
  apply(kValuesPerTurn);
}

void Averaging::record(const Party& party, const std::vector<std::size_t>& shares) {
  ++roster_.card.stats.rounds;
  memory_ = {streams_.mark(), found_.bits};
  report_.id = party.id;
  double weight = 0;
  for (const Member& member : party.members) {
    report_.members.push_back({to_hex(member.contact.id), member.weight, member.finite,
                               member.auxiliary, shares[report_.members.size()], member.note});
    weight += member.weight;
  }
  if (auto& version = report_.version)
    *version = {version->work + weight, version->step + 1, random_word(version->lineage, party.id)};
}

void Averaging::retry(const std::string& why) {
  report_.failed_time += lap();
  report_.failures.push_back(why);
  const std::size_t attempts = report_.failures.size();
  if (attempts == kMostAttempts)
    return finish(failure<Error>(cat("the round failed ", attempts, " times, lastly as ", why)));
  self_.after(static_cast<int>(attempts - 1) * self_.tick,
              [averaging = shared_from_this()] { averaging->search(); });
}

void Averaging::apply(std::size_t most_values) {
  if (!done_) return;
  const bool differences = options_.reply == ReplyMode::kDifference && weight() > 0;
  try {
    for (std::size_t values = 0; applied_ < replies_->size(); ++applied_) {
      if (values >= most_values)
        return self_.soon([averaging = shared_from_this()] { averaging->apply(kValuesPerTurn); });
      const Plan::Piece& piece = plan_->pieces()[applied_];
      plan_->apply(piece, std::exchange((*replies_)[applied_], {}), differences);
      values += piece.input.count();
    }
    plan_->finish();
  } catch (const std::exception&) {  // Only a device or the memory can fail here.
    return finish(std::current_exception());
  }
  report_.exchange_time = lap();
  finish(nullptr);
}

void Averaging::cancel(const std::string& why) {
  if (!done_) return;
  if (replies_) return apply(SIZE_MAX);
  if (search_) search_->cancel();
  if (exchange_) exchange_->cancel(why);
  finish(failure<Error>(why));
}

void Averaging::finish(const std::exception_ptr& error) {
  search_.reset();
  exchange_.reset();
  plan_.reset();
  std::exchange(done_, {})(std::move(report_), memory_, error);
}

Duration Averaging::lap() {
  const Duration start = std::exchange(lap_start_, self_.now());
  return lap_start_ - start;
}

}  // namespace thinwire::p2p
