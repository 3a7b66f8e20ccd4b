#include "gossip/labels.h"

#include <numeric>
#include <set>

#include "collective/scheduler.h"
#include "core/serialize.h"
#include "gossip/checks.h"

namespace thinwire::gossip {
namespace {

using Edges = std::set<std::pair<int, int>>;

Leg telling(const std::vector<int>& peers, const auto&... label) {
  const auto run = [bytes = serialize(label...)](auto, auto& pool) { return pool.copy(bytes); };
  return {.to = peers, .out = kNeighbours, .turns = 1, .run = run};
}

// What follows the text, which must be as `expected`.
ByteReader read_label(const Buffer& message, const std::string& expected, int rank, int peer) {
  ByteReader reader(message.bytes(), "label of a neighbour's message");
  if (const std::string_view text = reader.get_text(); text != expected)
    throw disagreement(rank, expected, peer, text);
  return reader;
}

void compare(const Edges& sent, const Edges& expected) {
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

// Every rank learns every edge, and so all find the same fault.
void add_check(Operation& operation, const PlanContext& context, const Exchange& exchange) {
  std::vector<int> all(context.size);
  std::iota(all.begin(), all.end(), 0);
  const std::string title = exchange.title + " with a check";
  operation.stages.push_back(
      {{telling(all, title, ranks_in(*exchange.round.dst), ranks_in(exchange.round.src))}});

  const auto run = [title, rank = context.rank](std::span<const Buffer> messages, auto& /*pool*/) {
    Edges sent;
    Edges expected;
    for (int peer = 0; peer < std::ssize(messages); ++peer) {
      ByteReader reader = read_label(messages[peer], title, rank, peer);
      for (const int to : get<std::vector<int>>(reader)) sent.emplace(peer, to);
      for (const int from : get<std::vector<int>>(reader)) expected.emplace(from, peer);
    }
    compare(sent, expected);
    return Buffer();
  };
  operation.stages.push_back({{{.from = all, .in = kNeighbours, .turns = 1, .run = run}}});
}

}  // namespace

void add_labels(Operation& operation, const PlanContext& context, const Exchange& exchange,
                const Contents& contents, const OnWeight& on_weight) {
  const int rank = context.rank;
  const std::string title = exchange.title + context.settings;
  operation.track = Track::neighbours();
  operation.description = title + contents(rank, rank);
  if (operation.description.size() > Frame::kMaxSize / 2)
    throw std::invalid_argument("there are too many tensors for one operation");
  if (exchange.check) add_check(operation, context, exchange);

  for (const auto& [peer, weight] : *exchange.round.dst)
    operation.stages.push_back({{telling({peer}, title + contents(rank, peer), weight)}});
  for (const int peer : ranks_in(exchange.round.src)) {
    const auto run = [=, text = title + contents(peer, rank)](auto messages, auto& /*pool*/) {
      on_weight(peer, read_label(messages[0], text, rank, peer).template get<double>());
      return Buffer();
    };
    operation.stages.push_back({{{.from = {peer}, .in = kNeighbours, .turns = 1, .run = run}}});
  }
}

void add_returned_weights(Operation& operation, const Exchange& exchange,
                          const OnWeight& on_weight) {
  for (const auto& [peer, weight] : exchange.round.src)
    operation.stages.push_back({{telling({peer}, weight)}});
  for (const int peer : ranks_in(*exchange.round.dst)) {
    const auto run = [=](std::span<const Buffer> messages, auto& /*pool*/) {
      ByteReader reader(messages[0].bytes(), "weight of a neighbour");
      const auto weight = reader.get<double>();
      if (!reader.rest().empty()) throw MismatchError(cat("rank ", peer, " is in another call"));
      on_weight(peer, weight);
      return Buffer();
    };
    operation.stages.push_back({{{.from = {peer}, .in = kNeighbours, .turns = 1, .run = run}}});
  }
}

}  // namespace thinwire::gossip
