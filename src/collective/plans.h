#pragma once

// Each operation, checked and laid out as stages. A caller's mistake throws here, before any
// traffic.

#include <memory>

#include "collective/operation.h"

namespace thinwire {

struct PlanContext {
  int rank;
  int size;
  std::shared_ptr<const Layout> layout;
  std::size_t chunk_bytes;
  /// What ranks must agree on about the group, as a clause for descriptions. Usually empty.
  std::string settings;
  Streams streams;
};

using Plan = std::unique_ptr<Operation>;

Plan plan_all_reduce(const PlanContext& context, std::vector<Request> parts,
                     const ReduceOptions& options);
Plan plan_reduce_scatter(const PlanContext& context, std::vector<Request> parts,
                         const ReduceOptions& options);

Plan plan_broadcast(const PlanContext& context, Request part, int src);
Plan plan_all_gather(const PlanContext& context, std::vector<Request> parts, const Sizes& sizes);
Plan plan_all_to_all(const PlanContext& context, Request part, const Sizes& sizes);
/// Ranks must agree on the title.
Plan plan_barrier(const PlanContext& context, const std::string& title = "barrier");

Plan plan_send(const PlanContext& context, Request part, int dst, float loss_scale,
               Lane lane = kDirect);
Plan plan_recv(const PlanContext& context, Request part, int src, Lane lane = kDirect);

}  // namespace thinwire
