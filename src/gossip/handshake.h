#pragma once

// The handshake before a gossip operation's data: neighbours check that they are in the same call,
// and exchange weights.

#include "gossip/gossip_op.h"

namespace thinwire::gossip {

/// Describes the tensors that one rank sends to another: a newline and one line for each tensor.
using DescribeEdge = std::function<std::string(int from, int to)>;
/// Receives the weight that a peer gives to its edge with this rank.
using OnWeight = std::function<void(int peer, double weight)>;

/// Adds the stages in which each rank sends its destinations a header, with the description and the
/// edge's weight, and verifies its sources' headers. With `op.check`, all ranks first check that
/// their edges agree. All later stages on the same `kNeighbours` channels wait for these stages.
void add_handshake(Operation& operation, const PlanContext& context, const GossipOp& op,
                   const DescribeEdge& describe_edge, const OnWeight& on_weight);
/// Adds the stages in which each rank tells its sources the weight that it gives them. Call this
/// after `add_handshake`.
void add_returned_weights(Operation& operation, const GossipOp& op, const OnWeight& on_weight);

}  // namespace thinwire::gossip
