#pragma once

// How gossip works. The operations are those of BlueFog (Ying et al., 2021): each rank replaces its
// tensor by a weighted sum of that tensor and its neighbours' tensors. A call is planned as an
// `Operation` and run by the group's scheduler, like a collective (collective/operation.h). But the
// ranks do not all compare their calls. Instead, a rank sends each destination a header before the
// data, and the destination compares the header with what it expects (handshake.h).
//
// Under a lossy codec, averaging is CHOCO-Gossip (Koloskova et al., 2019). Both ends of an edge
// keep the same copy of the sender's tensor, only the compressed difference from that copy is sent,
// and the copies are what is averaged (average.cpp, with the step size in rate.cpp). Windows are
// the one-sided form: a rank writes to or reads from its neighbours by RPC, with no matching call
// on their side (window_protocol.h and window_memory.h). They also support push-sum (Kempe et al.,
// 2003).

#include "collective/plans.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire::gossip {

/// Returns `codec` without error feedback, fitted to the shape of `x`. For "lowrank", the first
/// dimension gives the rows, as in reductions.
Codec fit_codec(const Codec& codec, const TensorView& x);

/// A `Part` whose policies have been resolved to a codec for each edge.
struct GossipPart {
  /// Runs the policies. They are user code, so no lock may be held.
  GossipPart(Part part, std::size_t position,
             const std::map<std::pair<int, int>, Policy>& edges = {});

  const Codec& codec_on(int from, int to) const;
  /// Whether any edge's codec is lossy. If so, all edges send differences.
  bool lossy() const;

  ResolvedPart resolved;
  std::map<std::pair<int, int>, Codec> edge_codecs;  ///< Overrides, by (sender, receiver).
};

/// One rank's part in a gossip operation.
struct GossipOp {
  std::string title;      ///< The neighbours must have the same title.
  topology::Round round;  ///< Its `dst` is always set.
  bool check = false;     ///< Whether all ranks first check that their edges agree.
  /// Returns all destinations of a source. Set only if messages follow a topology.
  std::function<std::vector<int>(int source)> destinations_of;
  std::optional<double> rate;  ///< As in `AverageOptions`.
};

Plan plan_average(const PlanContext& context, std::vector<GossipPart> items, const GossipOp& op);

/// Plans an all-gather among neighbours, as several operations. They run concurrently, and the last
/// to start ends last.
std::vector<Plan> plan_gather(const PlanContext& context, const ResolvedPart& part,
                              const GossipOp& op, const std::vector<int>& sources,
                              const Sizes& sizes);

}  // namespace thinwire::gossip
