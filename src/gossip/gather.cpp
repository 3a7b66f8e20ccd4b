// The plan of an all-gather among neighbours.

#include <algorithm>
#include <numeric>

#include "collective/planner.h"
#include "core/require.h"
#include "core/text.h"
#include "gossip/checks.h"
#include "gossip/handshake.h"

namespace thinwire::gossip {

// The handshake is followed by plain sends and receives, in order of rank distance. So whichever of
// them are in flight at once, their counterparts on the peers are in flight too.
std::vector<Plan> plan_gather(const PlanContext& context, const ResolvedPart& part,
                              const GossipOp& op, const std::vector<int>& sources,
                              const Sizes& sizes) {
  require(!part.x.shape().empty(), "a scalar has no first dimension to join along");
  require(sizes.size() == sources.size(), "there must be one size for each source");
  require(std::ranges::all_of(sizes, [](std::size_t rows) { return rows <= kMaxValues; }),
          "a size is too large");
  require(part.out.has_value(), "this operation needs an out");
  Shape shape = part.x.shape();
  const std::string rows = describe(part.x.dtype(), Shape(shape.begin() + 1, shape.end()));
  shape[0] = static_cast<std::int64_t>(std::reduce(sizes.begin(), sizes.end()));
  require(part.out->dtype() == part.x.dtype() && part.out->shape() == shape,
          cat("out is ", describe(part.out->dtype(), part.out->shape()), ", and must be ",
              describe(part.x.dtype(), shape)));
  require(!part.out->overlaps(part.x), "out must lie wholly apart from the input in memory");

  std::vector<Plan> plans;
  plans.push_back(std::make_unique<Operation>());
  plans[0]->key = part.key;
  add_handshake(
      *plans[0], context, op, [&](int /*from*/, int /*to*/) { return cat("\nrows of ", rows); },
      [](int /*source*/, double /*weight*/) {});

  std::map<int, TensorView> slots;
  for (std::size_t i = 0, first = 0; i < sources.size(); first += sizes[i++])
    slots.emplace(sources[i], part.out->rows(first, sizes[i]));
  for (int distance = 1; distance < context.size; ++distance) {
    const int to = (context.rank + distance) % context.size;
    const int from = (context.rank - distance + context.size) % context.size;
    if (op.round.dst->contains(to))
      plans.push_back(plan_send(context, {{part.x, part.codec, part.key}, 0}, to, 1, kNeighbours));
    if (const auto slot = slots.find(from); slot != slots.end())
      plans.push_back(plan_recv(context, {{slot->second, {}, part.key}, 0}, from, kNeighbours));
  }
  for (const Plan& plan : plans) plan->queue = OpQueue::neighbours();
  return plans;
}

}  // namespace thinwire::gossip
