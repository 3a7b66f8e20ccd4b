#pragma once

// The plans of operations among neighbours. In place of an agreement among all ranks, each message
// is preceded by a label, which its receiver compares with what it expects.

#include "collective/plans.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire::gossip {

/// `codec` without its feedback, for all of `x`. As in reductions, the first axis gives the rows.
Codec fitted(const Codec& codec, const TensorView& x);

/// A part, with its codecs chosen.
struct Item {
  /// Runs the policies, which are the caller's code: so not under any lock.
  Item(Part part, std::size_t position, const std::map<std::pair<int, int>, Policy>& edges = {});

  const Codec& codec_on(int from, int to) const;
  /// Whether any edge's codec is, so that all must send differences.
  bool lossy() const;

  Request request;
  std::map<std::pair<int, int>, Codec> edge_codecs;
};

/// One rank's part in an exchange.
struct Exchange {
  std::string title;      ///< Its neighbours must have the same.
  topology::Round round;  ///< With destinations.
  bool check = false;
  /// If messages follow a topology, it says who else hears from a source.
  std::function<std::vector<int>(int source)> audience_of;
  std::optional<double> rate;
};

Plan plan_average(const PlanContext& context, std::vector<Item> items, const Exchange& exchange);

/// They run side by side, and the last to start ends last.
std::vector<Plan> plan_gather(const PlanContext& context, const Request& part,
                              const Exchange& exchange, const std::vector<int>& sources,
                              const Sizes& sizes);

}  // namespace thinwire::gossip
