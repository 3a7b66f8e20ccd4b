#pragma once

// Each collective, checked and laid out as stages. A caller's mistake throws here, before any
// traffic.

#include <memory>

#include "collective/operation.h"

namespace thinwire {

struct PlanContext {
  int rank;
  int size;
  std::size_t chunk_bytes;
  Streams streams;
};

std::unique_ptr<Operation> plan_all_reduce(const PlanContext& context, std::vector<Request> parts,
                                           const ReduceOptions& options);
std::unique_ptr<Operation> plan_broadcast(const PlanContext& context, Request part, int src);
std::unique_ptr<Operation> plan_all_gather(const PlanContext& context, Request part);
std::unique_ptr<Operation> plan_barrier();

}  // namespace thinwire
