#include "thinwire/gossip/gossip.h"

#include <algorithm>

#include "collective/group_state.h"
#include "collective/planner.h"
#include "core/bytes.h"
#include "core/maps.h"
#include "core/random.h"
#include "core/require.h"
#include "gossip/checks.h"
#include "gossip/gossip_op.h"
#include "gossip/window_state.h"

namespace thinwire {
namespace {

using gossip::GossipOp;
using gossip::GossipPart;

// A topology as the caller set it, and with the weights that are in effect.
struct Graph {
  Graph(const Topology& topology, bool weighted)
      : original(topology),
        weighted(weighted),
        effective(weighted ? topology : topology.unweighted()) {}

  std::string describe() const {
    return cat(weighted ? "a weighted" : "an unweighted", " matrix whose hash is ",
               hash(text_of(std::as_bytes(std::span(original.weights())))));
  }

  Topology original;
  bool weighted;
  Topology effective;
};

std::vector<GossipPart> resolve_parts(std::vector<Part> parts, const AverageOptions& options) {
  gossip::check_rate(options.rate);
  std::vector<GossipPart> items;
  items.reserve(parts.size());
  for (Part& part : parts) items.emplace_back(std::move(part), items.size(), options.edge_codecs);
  return items;
}

// Validates the options, and returns the part that `self` plays. `self` is one of `size` ranks or
// hosts.
GossipOp make_op(const AverageOptions& options, const Graph* graph, int self, int size,
                 std::string_view noun) {
  for (const auto& [edge, codec] : options.edge_codecs) {
    gossip::check_index(edge.first, size, noun);
    gossip::check_peers({edge.second}, edge.first, size, noun);
  }
  GossipOp op{.round = options.round.value_or(topology::Round()), .rate = options.rate};
  topology::Round& round = op.round;
  gossip::check_weight(round.self_weight);
  if (round.dst) {
    for (const Weights* side : {&round.src, &*round.dst}) {
      gossip::check_peers(gossip::ranks_in(*side), self, size, noun);
      for (const auto& [peer, weight] : *side) gossip::check_weight(weight);
    }
    op.check = options.check;
    return op;
  }
  require(graph != nullptr, "there is no host topology: set one, or pass the weights");
  const Topology& topology = graph->effective;
  if (!options.round) std::tie(round.self_weight, round.src) = topology.receive_weights(self);
  const std::vector<int> sources = topology.sources(self);
  gossip::check_among(round.src, sources, "sources");
  for (const int source : sources) round.src.emplace(source, 0);
  round.dst = gossip::ones(topology.destinations(self));
  op.destinations_of = [&topology](int source) { return topology.destinations(source); };
  return op;
}

// Checks that all hosts have the same number of consecutive ranks, and returns that number.
int check_homogeneous(const Layout& layout) {
  const int local_size = static_cast<int>(layout.ranks_on(0).size());
  const int size = static_cast<int>(layout.hosts().size());
  bool even = size % local_size == 0;
  for (int rank = 0; rank < size; ++rank) even &= layout.host_of(rank) == rank / local_size;
  require(even, "every host must have the same number of ranks, and consecutive ones");
  return local_size;
}

// Turns an operation between hosts into the same operation between the hosts' first ranks.
void map_hosts_to_leaders(GossipOp& op, std::vector<GossipPart>& items, int local_size) {
  for (Weights* side : {&op.round.src, &*op.round.dst}) {
    for (const auto& [host, weight] : std::exchange(*side, {}))
      side->emplace(host * local_size, weight);
  }
  if (op.destinations_of) {
    op.destinations_of = [host_destinations = op.destinations_of, local_size](int source) {
      std::vector<int> destinations = host_destinations(source / local_size);
      for (int& host : destinations) host *= local_size;
      return destinations;
    };
  }
  for (GossipPart& item : items) {
    for (const auto& [edge, codec] : std::exchange(item.edge_codecs, {}))
      item.edge_codecs[{edge.first * local_size, edge.second * local_size}] = codec;
  }
}

std::string describe(const topology::Round& round) {
  const auto list = [](const Weights& weights) {
    std::string text;
    for (const auto& [peer, weight] : weights)
      text += cat(text.empty() ? "" : ", ", peer, ": ", static_cast<float>(weight));
    return cat("{", text, "}");
  };
  return cat("weight ", static_cast<float>(round.self_weight), ", sources ", list(round.src),
             " and destinations ", list(*round.dst));
}

}  // namespace

// Guarded by the group's lock.
struct Gossip::State {
  State(const std::shared_ptr<Group::State>& group, Graph graph)
      : group(group),
        context(group->context_with(
            Streams(group->options.seed, group->context.rank, group->context.size))),
        graph(std::move(graph)) {}

  // Starts a barrier that fails unless all ranks have the same topology.
  Future start_agreement(const std::string& title, const Graph& new_graph, int size) {
    require(
        new_graph.original.size() == size,
        cat("the topology has size ", new_graph.original.size(), ", and must have size ", size));
    return group->start(plan_barrier(context, cat(title, " with ", new_graph.describe())));
  }

  // Calls are numbered, so that an unexpected message cannot be mistaken for part of a later call.
  std::string title(std::string_view name) const { return cat(name, " number ", calls + 1); }

  // Starts the operations of one call, and returns the future of the last.
  Future start(std::vector<Plan> plans) {
    ++calls;
    for (Plan& plan : std::span(plans).first(plans.size() - 1)) {
      plan->continued = true;
      group->start(std::move(plan));
    }
    return group->start(std::move(plans.back()));
  }

  auto& live_windows() {
    std::erase_if(windows, [](const auto& entry) { return entry.second.expired(); });
    return windows;
  }

  const std::shared_ptr<Group::State> group;
  PlanContext context;
  Graph graph;
  // This rank's weights in the topology. Shared with the windows, which see its changes.
  std::shared_ptr<topology::Round> topology_round = std::make_shared<topology::Round>();
  std::optional<Graph> host_graph;
  std::optional<Future> ready;
  std::uint64_t calls = 0;
  // By name. An entry expires when its window is freed or destroyed.
  std::map<std::string, std::weak_ptr<const void>> windows;
};

Gossip::Gossip(const Group& group, const Topology& topology, bool weighted)
    : state_(std::make_shared<State>(group.state(), Graph(topology, weighted))) {
  set_topology_async(topology, weighted);
}

Future Gossip::ready() const {
  const auto guard = state_->group->lock();
  return *state_->ready;
}

Future Gossip::set_topology_async(const Topology& topology, bool weighted) {
  Graph graph(topology, weighted);
  const auto guard = state_->group->lock_open();
  if (!state_->live_windows().empty() && topology != state_->graph.original) {
    throw std::invalid_argument(cat("the topology cannot change while a window lives: free '",
                                    printable(state_->windows.begin()->first), "' first"));
  }
  state_->ready = state_->start_agreement("set_topology", graph, state_->context.size);
  state_->graph = std::move(graph);
  *state_->topology_round = topology::round_of(state_->graph.effective, state_->context.rank);
  return *state_->ready;
}

Future Gossip::set_host_topology_async(const Topology& topology, bool weighted) {
  Graph graph(topology, weighted);
  const Layout& layout = *state_->context.layout;
  check_homogeneous(layout);
  const auto guard = state_->group->lock_open();
  Future agreed = state_->start_agreement("set_host_topology", graph, layout.host_count());
  state_->host_graph = std::move(graph);
  return agreed;
}

Topology Gossip::topology() const {
  const auto guard = state_->group->lock();
  return state_->graph.original;
}

std::optional<Topology> Gossip::host_topology() const {
  const auto guard = state_->group->lock();
  return state_->host_graph ? std::optional(state_->host_graph->original) : std::nullopt;
}

Streams& Gossip::streams() { return state_->context.streams; }

Future Gossip::average_async(std::vector<Part> parts, const AverageOptions& options) {
  std::vector<GossipPart> items = resolve_parts(std::move(parts), options);
  const PlanContext& context = state_->context;
  const auto guard = state_->group->lock_open();
  GossipOp op = make_op(options, &state_->graph, context.rank, context.size, "rank");
  op.title = state_->title("average");
  std::vector<Plan> plans;
  plans.push_back(plan_average(context, std::move(items), op));
  return state_->start(std::move(plans));
}

// Three operations: a mean onto each host's first rank (the leader), averaging between the leaders,
// and a broadcast inside each host.
Future Gossip::hierarchical_average_async(std::vector<Part> parts, const AverageOptions& options) {
  std::vector<GossipPart> inter_items = resolve_parts(std::move(parts), options);
  const PlanContext& context = state_->context;
  const Layout& layout = *context.layout;
  const int local_size = check_homogeneous(layout);
  const int host = layout.host_of(context.rank);
  const int leader = host * local_size;
  std::vector<int> followers = layout.ranks_on(host);
  std::erase(followers, leader);

  const auto guard = state_->group->lock_open();
  const auto& graph = state_->host_graph;
  GossipOp inter_op =
      make_op(options, graph ? &*graph : nullptr, host, layout.host_count(), "host");
  inter_op.title = state_->title("hierarchical_average");
  GossipOp reduce_op{cat(inter_op.title, " with ", describe(inter_op.round)),
                     {1, {}, Weights{{leader, 1}}}};
  GossipOp broadcast_op{inter_op.title, {0, {{leader, 1}}, Weights()}};
  map_hosts_to_leaders(inter_op, inter_items, local_size);
  if (context.rank == leader) {
    reduce_op.round = {1.0 / local_size, {}, Weights()};
    for (const int follower : followers) reduce_op.round.src[follower] = 1.0 / local_size;
    broadcast_op.round = {1, {}, gossip::ones(followers)};
  } else {
    inter_op.round = {1, {}, Weights()};
  }

  std::vector<GossipPart> reduce_items;
  std::vector<GossipPart> broadcast_items;
  for (GossipPart& item : inter_items) {
    ResolvedPart& part = item.resolved;
    reduce_items.emplace_back(Part{part.x, {}, part.key, part.out}, 0);
    part.x = std::exchange(part.out, std::nullopt).value_or(part.x);
    broadcast_items.emplace_back(Part{part.x, {}, part.key}, 0);
  }
  std::vector<Plan> plans;
  plans.push_back(plan_average(context, std::move(reduce_items), reduce_op));
  plans.push_back(plan_average(context, std::move(inter_items), inter_op));
  plans.push_back(plan_average(context, std::move(broadcast_items), broadcast_op));
  return state_->start(std::move(plans));
}

Future Gossip::pair_average_async(std::vector<Part> parts, int partner, double self_weight,
                                  double partner_weight, std::optional<double> rate) {
  const AverageOptions options{
      .round = topology::Round{self_weight, {{partner, partner_weight}}, {{{partner, 1}}}},
      .check = false,
      .rate = rate};
  std::vector<GossipPart> items = resolve_parts(std::move(parts), options);
  const PlanContext& context = state_->context;
  GossipOp op = make_op(options, nullptr, context.rank, context.size, "rank");
  op.title = "pair_average";
  return state_->group->submit([&] { return plan_average(context, std::move(items), op); });
}

Future Gossip::all_gather_async(Part part, const GatherOptions& options) {
  const ResolvedPart resolved(std::move(part), 0);
  const PlanContext& context = state_->context;
  require(options.src.has_value() == options.dst.has_value(),
          "give both the sources and the destinations, or neither");
  const auto guard = state_->group->lock_open();
  const Topology& topology = state_->graph.effective;
  const auto sources = options.src.value_or(topology.sources(context.rank));
  const auto destinations = options.dst.value_or(topology.destinations(context.rank));
  for (const auto* side : {&sources, &destinations})
    gossip::check_peers(*side, context.rank, context.size);
  const GossipOp op{state_->title("all_gather among neighbours"),
                    {0, gossip::ones(sources), gossip::ones(destinations)},
                    options.check && options.src.has_value()};
  const std::size_t rows = resolved.x.shape().empty() ? 0 : resolved.x.shape()[0];
  return state_->start(plan_gather(context, resolved, op, sources,
                                   options.sizes.value_or(Sizes(sources.size(), rows))));
}

Window Gossip::window(const std::string& name, TensorView x, const WindowOptions& options) {
  const auto guard = state_->group->lock_open();
  require(!state_->live_windows().contains(name),
          cat("there is already a window '", printable(name), "'"));
  auto window = std::make_unique<Window::State>(state_->group, state_->topology_round, name,
                                                std::move(x), options);
  state_->windows[name] = window->name_token;
  return Window(std::move(window));
}

std::vector<std::string> Gossip::windows() const {
  const auto guard = state_->group->lock();
  return keys_of(state_->live_windows());
}

void Gossip::wait(const Future& future) const {
  state_->group->await(future);
  future.wait();
}

Topology infer_topology(Group& group, const std::vector<int>& neighbours, Side side,
                        const std::function<void(const Future&)>& waiter) {
  const int size = group.size();
  gossip::check_peers(neighbours, group.rank(), size);
  std::vector<std::uint8_t> own(size);
  for (const int peer : neighbours) own[peer] = 1;
  std::vector<std::uint8_t> all(own.size() * size);
  const char* const key = side == Side::kSources ? "sources" : "destinations";
  const Part part{.x = own, .key = key, .out = all};
  const Future gathered = group.all_gather_async({part}, {}, Streams(0, group.rank(), size));
  try {
    waiter ? waiter(gathered) : group.wait(gathered);
  } catch (...) {
    // The gather's buffers are about to be freed.
    group.abort("it was stopped while inferring a topology");
    throw;
  }
  std::vector<double> weights(all.size());
  for (std::size_t i = 0; i < all.size(); ++i)
    weights[side == Side::kSources ? i % size * size + i / size : i] = all[i];
  return Topology(size, std::move(weights)).unweighted();
}

}  // namespace thinwire
