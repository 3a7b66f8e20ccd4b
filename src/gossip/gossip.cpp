#include "thinwire/gossip/gossip.h"

#include <algorithm>

#include "collective/group_state.h"
#include "collective/planner.h"
#include "core/bytes.h"
#include "core/random.h"
#include "core/require.h"
#include "gossip/checks.h"
#include "gossip/exchange.h"
#include "gossip/window_state.h"

namespace thinwire {
namespace {

using gossip::Exchange;
using gossip::Item;

// A topology, as it was set and as it is used.
struct Graph {
  Graph(const Topology& topology, bool weighted)
      : given(topology), weighted(weighted), used(weighted ? topology : topology.unweighted()) {}

  std::string describe() const {
    return cat(weighted ? "a weighted" : "an unweighted", " matrix whose hash is ",
               hash(text_of(std::as_bytes(std::span(given.weights())))));
  }

  Topology given;
  bool weighted;
  Topology used;
};

std::vector<Item> items_for(std::vector<Part> parts, const AverageOptions& options) {
  gossip::check_rate(options.rate);
  std::vector<Item> items;
  items.reserve(parts.size());
  for (Part& part : parts) items.emplace_back(std::move(part), items.size(), options.edge_codecs);
  return items;
}

// The part of `self`, which is one of `size` ranks or hosts.
Exchange exchange_for(const AverageOptions& options, const Graph* graph, int self, int size,
                      std::string_view noun) {
  for (const auto& [edge, codec] : options.edge_codecs) {
    gossip::check_member(edge.first, size, noun);
    gossip::check_peers({edge.second}, edge.first, size, noun);
  }
  Exchange exchange{.round = options.round.value_or(topology::Round()), .rate = options.rate};
  topology::Round& round = exchange.round;
  gossip::check_weight(round.self_weight);
  if (round.dst) {
    for (const Weights* side : {&round.src, &*round.dst}) {
      gossip::check_peers(gossip::ranks_in(*side), self, size, noun);
      for (const auto& [peer, weight] : *side) gossip::check_weight(weight);
    }
    exchange.check = options.check;
    return exchange;
  }
  require(graph != nullptr, "there is no host topology: set one, or pass the weights");
  const Topology& topology = graph->used;
  if (!options.round) std::tie(round.self_weight, round.src) = topology.receive_weights(self);
  const std::vector<int> sources = topology.sources(self);
  gossip::check_among(round.src, sources, "sources");
  for (const int source : sources) round.src.emplace(source, 0);
  round.dst = gossip::ones(topology.destinations(self));
  exchange.audience_of = [&topology](int source) { return topology.destinations(source); };
  return exchange;
}

// The number of ranks on each host.
int check_homogeneous(const Layout& layout) {
  const int local_size = static_cast<int>(layout.ranks_on(0).size());
  const int size = static_cast<int>(layout.hosts().size());
  bool even = size % local_size == 0;
  for (int rank = 0; rank < size; ++rank) even &= layout.host_of(rank) == rank / local_size;
  require(even, "every host must have the same number of ranks, and consecutive ones");
  return local_size;
}

// The same between hosts' first ranks.
void spread_out(Exchange& exchange, std::vector<Item>& items, int local_size) {
  for (Weights* side : {&exchange.round.src, &*exchange.round.dst}) {
    for (const auto& [host, weight] : std::exchange(*side, {}))
      side->emplace(host * local_size, weight);
  }
  if (exchange.audience_of) {
    exchange.audience_of = [of_host = exchange.audience_of, local_size](int source) {
      std::vector<int> audience = of_host(source / local_size);
      for (int& host : audience) host *= local_size;
      return audience;
    };
  }
  for (Item& item : items) {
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

// Under the group's lock.
struct Gossip::State {
  State(const std::shared_ptr<Group::State>& group, Graph graph)
      : group(group),
        context(group->context_with(
            Streams(group->options.seed, group->context.rank, group->context.size))),
        graph(std::move(graph)) {}

  Future agree(const std::string& title, const Graph& wanted, int size) {
    require(wanted.given.size() == size,
            cat("the topology has size ", wanted.given.size(), ", and must have size ", size));
    return group->start(plan_barrier(context, cat(title, " with ", wanted.describe())));
  }

  // Calls are numbered, so that a message that nobody expected cannot pass for a later one.
  std::string title(std::string_view name) const { return cat(name, " number ", calls + 1); }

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
  // Windows follow it too.
  std::shared_ptr<topology::Round> own_round = std::make_shared<topology::Round>();
  std::optional<Graph> host_graph;
  std::optional<Future> ready;
  std::uint64_t calls = 0;
  std::map<std::string, std::weak_ptr<const void>> windows;
};

Gossip::Gossip(const Group& group, const Topology& topology, bool weighted)
    : state_(std::make_shared<State>(group.state(), Graph(topology, weighted))) {
  set_topology_async(topology, weighted);
}

Future Gossip::ready() const {
  const auto held = state_->group->lock();
  return *state_->ready;
}

Future Gossip::set_topology_async(const Topology& topology, bool weighted) {
  Graph graph(topology, weighted);
  const auto held = state_->group->lock_open();
  if (!state_->live_windows().empty() && topology != state_->graph.given) {
    throw std::invalid_argument(cat("the topology cannot change while a window lives: free '",
                                    printable(state_->windows.begin()->first), "' first"));
  }
  state_->ready = state_->agree("set_topology", graph, state_->context.size);
  state_->graph = std::move(graph);
  *state_->own_round = topology::round_of(state_->graph.used, state_->context.rank);
  return *state_->ready;
}

Future Gossip::set_host_topology_async(const Topology& topology, bool weighted) {
  Graph graph(topology, weighted);
  const Layout& layout = *state_->context.layout;
  check_homogeneous(layout);
  const auto held = state_->group->lock_open();
  Future agreed = state_->agree("set_host_topology", graph, layout.host_count());
  state_->host_graph = std::move(graph);
  return agreed;
}

Topology Gossip::topology() const {
  const auto held = state_->group->lock();
  return state_->graph.given;
}

std::optional<Topology> Gossip::host_topology() const {
  const auto held = state_->group->lock();
  return state_->host_graph ? std::optional(state_->host_graph->given) : std::nullopt;
}

Streams& Gossip::streams() { return state_->context.streams; }

Future Gossip::average_async(std::vector<Part> parts, const AverageOptions& options) {
  std::vector<Item> items = items_for(std::move(parts), options);
  const PlanContext& context = state_->context;
  const auto held = state_->group->lock_open();
  Exchange exchange = exchange_for(options, &state_->graph, context.rank, context.size, "rank");
  exchange.title = state_->title("average");
  std::vector<Plan> plans;
  plans.push_back(plan_average(context, std::move(items), exchange));
  return state_->start(std::move(plans));
}

// Three exchanges: to the first rank of each host, between those, and back.
Future Gossip::hierarchical_average_async(std::vector<Part> parts, const AverageOptions& options) {
  std::vector<Item> between = items_for(std::move(parts), options);
  const PlanContext& context = state_->context;
  const Layout& layout = *context.layout;
  const int local_size = check_homogeneous(layout);
  const int host = layout.host_of(context.rank);
  const int first = host * local_size;
  std::vector<int> mates = layout.ranks_on(host);
  std::erase(mates, first);

  const auto held = state_->group->lock_open();
  const auto& graph = state_->host_graph;
  Exchange outer =
      exchange_for(options, graph ? &*graph : nullptr, host, layout.host_count(), "host");
  outer.title = state_->title("hierarchical_average");
  Exchange inward{cat(outer.title, " with ", describe(outer.round)), {1, {}, Weights{{first, 1}}}};
  Exchange outward{outer.title, {0, {{first, 1}}, Weights()}};
  spread_out(outer, between, local_size);
  if (context.rank == first) {
    inward.round = {1.0 / local_size, {}, Weights()};
    for (const int mate : mates) inward.round.src[mate] = 1.0 / local_size;
    outward.round = {1, {}, gossip::ones(mates)};
  } else {
    outer.round = {1, {}, Weights()};
  }

  std::vector<Item> gathered;
  std::vector<Item> spread;
  for (Item& item : between) {
    Request& part = item.request;
    gathered.emplace_back(Part{part.x, {}, part.key, part.out}, 0);
    part.x = std::exchange(part.out, std::nullopt).value_or(part.x);
    spread.emplace_back(Part{part.x, {}, part.key}, 0);
  }
  std::vector<Plan> plans;
  plans.push_back(plan_average(context, std::move(gathered), inward));
  plans.push_back(plan_average(context, std::move(between), outer));
  plans.push_back(plan_average(context, std::move(spread), outward));
  return state_->start(std::move(plans));
}

Future Gossip::pair_average_async(std::vector<Part> parts, int partner, double self_weight,
                                  double partner_weight, std::optional<double> rate) {
  const AverageOptions options{
      .round = topology::Round{self_weight, {{partner, partner_weight}}, {{{partner, 1}}}},
      .check = false,
      .rate = rate};
  std::vector<Item> items = items_for(std::move(parts), options);
  const PlanContext& context = state_->context;
  Exchange exchange = exchange_for(options, nullptr, context.rank, context.size, "rank");
  exchange.title = "pair_average";
  return state_->group->submit([&] { return plan_average(context, std::move(items), exchange); });
}

Future Gossip::all_gather_async(Part part, const GatherOptions& options) {
  const Request request(std::move(part), 0);
  const PlanContext& context = state_->context;
  require(options.src.has_value() == options.dst.has_value(),
          "give both the sources and the destinations, or neither");
  const auto held = state_->group->lock_open();
  const Topology& topology = state_->graph.used;
  const auto sources = options.src.value_or(topology.sources(context.rank));
  const auto destinations = options.dst.value_or(topology.destinations(context.rank));
  for (const auto* side : {&sources, &destinations})
    gossip::check_peers(*side, context.rank, context.size);
  const Exchange exchange{state_->title("all_gather among neighbours"),
                          {0, gossip::ones(sources), gossip::ones(destinations)},
                          options.check && options.src.has_value()};
  const std::size_t rows = request.x.shape().empty() ? 0 : request.x.shape()[0];
  return state_->start(plan_gather(context, request, exchange, sources,
                                   options.sizes.value_or(Sizes(sources.size(), rows))));
}

Window Gossip::window(const std::string& name, TensorView x, const WindowOptions& options) {
  const auto held = state_->group->lock_open();
  require(!state_->live_windows().contains(name),
          cat("there is already a window '", printable(name), "'"));
  auto window = std::make_unique<Window::State>(state_->group, state_->own_round, name,
                                                std::move(x), options);
  state_->windows[name] = window->life;
  return Window(std::move(window));
}

std::vector<std::string> Gossip::windows() const {
  const auto held = state_->group->lock();
  std::vector<std::string> names;
  for (const auto& [name, life] : state_->live_windows()) names.push_back(name);
  return names;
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
    group.abort("it was stopped while inferring a topology");  // The lists are about to go.
    throw;
  }
  std::vector<double> weights(all.size());
  for (std::size_t i = 0; i < all.size(); ++i)
    weights[side == Side::kSources ? i % size * size + i / size : i] = all[i];
  return Topology(size, std::move(weights)).unweighted();
}

}  // namespace thinwire
