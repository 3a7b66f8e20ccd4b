#include "gossip/handshake.h"

#include <numeric>
#include <set>

#include "collective/scheduler.h"
#include "core/serialize.h"
#include "gossip/checks.h"

namespace thinwire::gossip {
namespace {

using Edges = std::set<std::pair<int, int>>;

// Returns a loop that sends one message, with the serialised `fields`, to `peers`.
ChunkLoop send_loop(const std::vector<int>& peers, const auto&... fields) {
  const auto run = [bytes = serialize(fields...)](auto, auto& pool) { return pool.copy(bytes); };
  return {.to = peers, .out = kNeighbours, .iterations = 1, .run = run};
}

// Returns a loop that passes one message from each of `peers` to `run`.
ChunkLoop receive_loop(const std::vector<int>& peers, const auto& run) {
  return {.from = peers, .in = kNeighbours, .iterations = 1, .run = run};
}

// Checks that a header's description equals `expected`. Returns a reader for the rest of the
// header.
ByteReader read_header(const Buffer& message, const std::string& expected, int rank, int peer) {
  ByteReader reader(message.bytes(), "header of a neighbour's message");
  if (const std::string_view text = reader.get_text(); text != expected)
    throw mismatch_error(rank, expected, peer, text);
  return reader;
}

void check_edges_match(const Edges& sent, const Edges& expected) {
  for (const auto& [from, to] : sent) {
    if (expected.contains({from, to})) continue;
    throw MismatchError(cat("ranks disagree: rank ", from, " lists rank ", to,
                            " as a destination, but is not among its sources"));
  }
  for (const auto& [from, to] : expected) {
    if (sent.contains({from, to})) continue;
    throw MismatchError(cat("ranks disagree: rank ", to, " lists rank ", from,
                            " as a source, but is not among its destinations"));
  }
}

// Every rank learns every edge, so all ranks report the same mismatch.
void add_edge_check(Operation& operation, const PlanContext& context, const GossipOp& op) {
  std::vector<int> all(context.size);
  std::iota(all.begin(), all.end(), 0);
  const std::string title = op.title + " with a check";
  operation.stages.push_back(
      {{send_loop(all, title, ranks_in(*op.round.dst), ranks_in(op.round.src))}});

  const auto run = [title, rank = context.rank](std::span<const Buffer> messages, auto& /*pool*/) {
    Edges sent;
    Edges expected;
    for (int peer = 0; peer < std::ssize(messages); ++peer) {
      ByteReader reader = read_header(messages[peer], title, rank, peer);
      for (const int to : get<std::vector<int>>(reader)) sent.emplace(peer, to);
      for (const int from : get<std::vector<int>>(reader)) expected.emplace(from, peer);
    }
    check_edges_match(sent, expected);
    return Buffer();
  };
  operation.stages.push_back({{receive_loop(all, run)}});
}

}  // namespace

void add_handshake(Operation& operation, const PlanContext& context, const GossipOp& op,
                   const DescribeEdge& describe_edge, const OnWeight& on_weight) {
  const int rank = context.rank;
  const std::string title = op.title + context.settings;
  operation.queue = OpQueue::neighbours();
  operation.description = title + describe_edge(rank, rank);
  if (operation.description.size() > Frame::kMaxSize / 2)
    throw std::invalid_argument("there are too many tensors for one operation");
  if (op.check) add_edge_check(operation, context, op);

  for (const auto& [peer, weight] : *op.round.dst)
    operation.stages.push_back({{send_loop({peer}, title + describe_edge(rank, peer), weight)}});
  for (const int peer : ranks_in(op.round.src)) {
    const auto run = [=, text = title + describe_edge(peer, rank)](auto messages, auto& /*pool*/) {
      on_weight(peer, read_header(messages[0], text, rank, peer).template get<double>());
      return Buffer();
    };
    operation.stages.push_back({{receive_loop({peer}, run)}});
  }
}

void add_returned_weights(Operation& operation, const GossipOp& op, const OnWeight& on_weight) {
  for (const auto& [peer, weight] : op.round.src)
    operation.stages.push_back({{send_loop({peer}, weight)}});
  for (const int peer : ranks_in(*op.round.dst)) {
    const auto run = [=](std::span<const Buffer> messages, auto& /*pool*/) {
      ByteReader reader(messages[0].bytes(), "weight of a neighbour");
      const auto weight = reader.get<double>();
      if (!reader.rest().empty()) throw MismatchError(cat("rank ", peer, " is in another call"));
      on_weight(peer, weight);
      return Buffer();
    };
    operation.stages.push_back({{receive_loop({peer}, run)}});
  }
}

}  // namespace thinwire::gossip
