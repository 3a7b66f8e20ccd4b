#pragma once

#include "swarm/exchange.h"
#include "swarm/search.h"

namespace thinwire::p2p {

/// What one call hands on to the next under its key.
struct Memory {
  Streams::Mark codec_state;
  std::optional<std::uint64_t> bits;
};

/// One call of `average`: it searches and exchanges until a round commits, and then applies it.
class Averaging : public std::enable_shared_from_this<Averaging> {
 public:
  /// After an error, the tensors and the memory are as they were.
  using Done = std::function<void(RoundReport, const Memory&, const std::exception_ptr& error)>;

  Averaging(Self& self, Calls& calls, Roster& roster, std::shared_ptr<const Plan> plan,
            RoundOptions options, Memory memory, Done done);

  void search();
  /// It has ended when this returns. A round that is being applied is applied whole.
  void cancel(const std::string& why);

 private:
  double weight() const { return plan_->finite() ? options_.weight : 0; }
  Join request() const;
  void on_found(const Join::Answer& answer);
  void on_exchanged(Exchange::Result result);
  void retry(const std::string& why);
  void record(const Party& party, const std::vector<std::size_t>& shares);
  void apply(std::size_t most_values);
  void give_up_at(const std::weak_ptr<Search>& search, Duration deadline);
  void finish(const std::exception_ptr& error);
  Duration lap();

  Self& self_;
  Calls& calls_;
  Roster& roster_;
  std::shared_ptr<const Plan> plan_;
  const RoundOptions options_;
  Memory memory_;
  Done done_;

  std::shared_ptr<Search> search_;
  std::shared_ptr<Exchange> exchange_;
  Join::Answer found_;
  Streams streams_;
  std::optional<std::vector<Buffer>> replies_;  // Once committed.
  std::size_t applied_ = 0;
  Duration lap_start_;
  RoundReport report_;
};

}  // namespace thinwire::p2p
