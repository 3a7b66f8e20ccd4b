#pragma once

// Validates each operation and lays it out as stages. An invalid argument throws here, before
// anything is sent.

#include <memory>

#include "collective/operation.h"

namespace thinwire {

/// What planning needs to know about the group.
struct PlanContext {
  int rank;
  int size;
  std::shared_ptr<const Layout> layout;
  std::size_t chunk_bytes;
  /// The group's settings on which ranks must agree, as a clause for descriptions. Usually empty.
  std::string settings;
  Streams streams;
};

/// An operation that has been planned and not yet started.
using Plan = std::unique_ptr<Operation>;

Plan plan_all_reduce(const PlanContext& context, std::vector<ResolvedPart> parts,
                     const ReduceOptions& options);
Plan plan_reduce_scatter(const PlanContext& context, std::vector<ResolvedPart> parts,
                         const ReduceOptions& options);

Plan plan_broadcast(const PlanContext& context, ResolvedPart part, int src);
Plan plan_all_gather(const PlanContext& context, std::vector<ResolvedPart> parts,
                     const Sizes& sizes);
Plan plan_all_to_all(const PlanContext& context, ResolvedPart part, const Sizes& sizes);
/// All ranks must pass the same title, so a barrier can also check that they agree on something.
Plan plan_barrier(const PlanContext& context, const std::string& title = "barrier");

Plan plan_send(const PlanContext& context, ResolvedPart part, int dst, float loss_scale,
               ChannelId channel = kPointToPoint);
Plan plan_recv(const PlanContext& context, ResolvedPart part, int src,
               ChannelId channel = kPointToPoint);

}  // namespace thinwire
