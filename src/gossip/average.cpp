// Exact tensors are averaged chunk by chunk as they arrive. A lossy one goes as feeds: a feed is
// one rank's tensor, of which it and some of its destinations keep the same copy. The sender
// encodes the difference from its copy, and sends that to them and to itself. Once all copies are
// up to date, they are what is averaged.

#include <algorithm>
#include <set>

#include "codec/arrays.h"
#include "collective/factored.h"
#include "collective/on_device.h"
#include "core/random.h"
#include "core/require.h"
#include "gossip/checks.h"
#include "gossip/labels.h"

namespace thinwire::gossip {
namespace {

using low_rank::Pass;

constexpr std::size_t kMaxKeyLength = 1024;

// Who sends a message, and who gets it.
struct Route {
  int from;
  std::vector<int> to;

  bool operator<(const Route& other) const {
    return std::tie(from, to) < std::tie(other.from, other.to);
  }
  std::string name() const {
    if (to.size() <= 16) return cat(" from ", from, " to [", join(to), "]");
    return cat(" from ", from, " to ", hash(join(to)));
  }
};

// The weights of this rank and its sources, in the order of their ranks.
struct Mix {
  std::size_t place_of(int rank) const {
    return std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin();
  }

  std::vector<int> ranks;
  std::vector<double> weights;
  Weights outgoing;  // With those that the destinations apply, where copies are kept by edge.
};

TensorView view_of(const Operand& residual, const TensorView& like) {
  return TensorView(residual.bytes, DType::kFloat32, like.shape()).at(like.place());
}

class Averaging {
 public:
  Averaging(const PlanContext& context, const Exchange& exchange)
      : context_(context), exchange_(exchange), rank_(context.rank) {
    Weights all = exchange.round.src;
    all[rank_] = exchange.round.self_weight;
    for (const auto& [rank, weight] : all) {
      mix_->ranks.push_back(rank);
      mix_->weights.push_back(weight);
    }
  }

  void add(Item item) {
    Request& part = item.request;
    check_floating(part.x);
    check_in_place(part);
    const bool lossy = item.lossy();
    require(!lossy || !part.key.empty(),
            "under a lossy codec, neighbours keep copies of each tensor: name this one with a key");
    require(part.key.size() <= kMaxKeyLength, "a key has at most 1024 bytes");
    require(!lossy || keys_.insert(part.key).second, "two tensors have the same key");
    if (operation_->members.empty()) operation_->key = part.key;

    const auto has_kernels = [&](const auto& edge) {
      return gpu::has_kernels(part.x.dtype(), edge.second);
    };
    const bool on_host = !gpu::has_kernels(part.x.dtype(), part.codec) ||
                         !std::ranges::all_of(item.edge_codecs, has_kernels);
    Member& tensor = operation_->members.emplace_back(part, Streams(), StreamCall::Options());
    DeviceWork::admit(*operation_, tensor, on_host);

    std::string line = cat("\n", describe(part.x.dtype(), part.x.shape()));
    if (!part.key.empty()) line += cat(" under key '", printable(part.key, kMaxKeyLength), "'");
    if (!lossy) {
      exact_.insert(&tensor);
      contents_[{rank_, rank_}] += line += cat(" with codec ", part.codec.name());
      for (const int peer : destinations()) contents_[{rank_, peer}] += line;
      for (const int peer : sources()) contents_[{peer, rank_}] += line;
      return;
    }
    contents_[{rank_, rank_}] += line;
    tensor.cargo = Cargo::kMatrix;
    add_feeds(item, tensor, line);
  }

  Plan finish() {
    std::vector<Stage>& stages = operation_->stages;
    stages.push_back(computing(subtracting_, "encode"));
    stages.push_back(shipping_.packing());
    add_labels(
        *operation_, context_, exchange_,
        [this](int from, int to) {
          return contents_[{from, to}];
        },
        [mix = mix_](int source, double weight) { mix->weights[mix->place_of(source)] *= weight; });
    if (by_edge_) {
      mix_->outgoing = *exchange_.round.dst;
      add_returned_weights(*operation_, exchange_, [mix = mix_](int peer, double weight) {
        mix->outgoing[peer] *= weight;
      });
    }

    carry(exact_, {.to = with_self(destinations())}, {.own_place = 0, .outgoing = Hop::kOut});
    carry(exact_, {.from = mix_->ranks}, {.weights = mix_->weights, .store = true});
    for (const auto& [route, members] : feeds_) {
      if (route.from == rank_)
        carry(members, {.to = with_self(route.to)}, {.own_place = 0, .outgoing = Hop::kOut});
      carry(members, {.from = {route.from}}, {.store = true});
    }
    stages.push_back(shipping_.unpacking());
    // It also keeps the weights alive.
    concluding_.push_back({.owner = mix_});
    stages.push_back(computing(std::move(concluding_), "average"));
    return std::move(operation_);
  }

 private:
  using Members = std::set<const Member*>;

  std::vector<int> sources() const { return ranks_in(exchange_.round.src); }
  std::vector<int> destinations() const { return ranks_in(*exchange_.round.dst); }
  std::vector<int> with_self(std::vector<int> ranks) const {
    ranks.push_back(rank_);
    return ranks;
  }

  void carry(const Members& members, Leg route, const Recipe& recipe) {
    route.in = route.out = kNeighbours;
    const auto slicing = [members](const Member& member) {
      return members.contains(&member) ? whole(member) : Slice();
    };
    operation_->stages.push_back({{leg_over({operation_->members, slicing, context_.chunk_bytes},
                                            std::move(route), recipe)}});
  }

  double rate_of(const Item& item) const {
    if (exchange_.rate) return *exchange_.rate;
    const TensorView& x = item.request.x;
    double rate = consensus_rate(fitted(item.request.codec, x), x.shape());
    for (const auto& [edge, codec] : item.edge_codecs)
      rate = std::min(rate, consensus_rate(fitted(codec, x), x.shape()));
    return rate;
  }

  // y = x + rate * (the sources' weighted copies - (1 - self) * its own copy). The mean is kept
  // whatever the codec loses, as each copy is added in some ranks and taken from another.
  void add_feeds(const Item& item, Member& tensor, const std::string& line) {
    const double rate = rate_of(item);
    const bool shared = exchange_.audience_of && item.edge_codecs.empty();
    const auto follow = [&](const Route& route) -> Member& {
      Member& copy = add_feed(item, tensor, route);
      const std::string text =
          cat(line, " with codec ", copy.codec.name(), " at rate ", static_cast<float>(rate),
              " after ", copy.call.turn(), " such calls");
      for (const int to : route.to) contents_[{route.from, to}] += text;
      return copy;
    };
    by_edge_ |= !shared;
    std::vector<std::pair<int, const Member*>> own;
    std::vector<std::pair<int, const Member*>> others;
    for (const int peer : destinations()) {
      if (own.empty() || !shared)
        own.emplace_back(peer, &follow({rank_, shared ? destinations() : std::vector{peer}}));
    }
    for (const int peer : sources()) {
      others.emplace_back(
          peer, &follow({peer, shared ? exchange_.audience_of(peer) : std::vector{rank_}}));
    }
    if (tensor.x.count() == 0) return;

    const double given = rate * (1 - exchange_.round.self_weight);
    concluding_.push_back(Pass::single([&tensor, own, others, rate, given, shared, mix = mix_] {
      const auto copy_in = [&](const Member* feed) {
        return view_of(*feed->call.feedback().after, tensor.x);
      };
      std::vector<Summand> terms;
      terms.reserve(own.size() + others.size() + 1);
      double untaken = given;
      for (const auto& [peer, feed] : own) {
        const double taken = shared ? given : rate * mix->outgoing[peer];
        terms.push_back({copy_in(feed), -taken});
        untaken -= taken;
      }
      for (const auto& [peer, feed] : others)
        terms.push_back({copy_in(feed), rate * mix->weights[mix->place_of(peer)]});
      terms.push_back({tensor.x, 1 - untaken});  // Once the rest has cancelled.
      weighted_sum(tensor.out, terms);
    }));
  }

  // Returns the member whose stream has the copy.
  Member& add_feed(const Item& item, const Member& tensor, const Route& route) {
    const std::string key = item.request.key + route.name();
    const TensorView& x = tensor.x;
    Request request({x, fitted(item.codec_on(route.from, route.to[0]), x), key}, 0);
    Member& copy = operation_->members.emplace_back(
        std::move(request), context_.streams,
        StreamCall::Options{x.count(), FeedbackOptions(), 1, 0, x.place().device});
    copy.given = {tensor.given_x(), tensor.given_out()};
    copy.writes = false;
    copy.differential = true;
    if (const auto* options = copy.codec.low_rank();
        options && copy.call.turn() < options->warmup) {
      copy.codec = copy.reply = Codec();
      copy.cargo = Cargo::kValues;
    }
    feeds_[route].insert(copy.cargo == Cargo::kMatrix ? &add_factors(copy, route, key) : &copy);
    return copy;
  }

  // "lowrank" needs the whole difference at once. Returns the member that carries its factors.
  Member& add_factors(Member& copy, const Route& route, const std::string& key) {
    const Array difference(DType::kFloat32, copy.x.shape(), copy.x.place());
    const TensorView& values = difference.view();
    const bool sends = route.from == rank_;
    const auto stream =
        StreamCall::Options::of(copy.codec, values.count(), 1, values.place().device);
    Member& matrix = operation_->members.emplace_back(
        Request({values, copy.codec, key + " as factors"}, 0), sends ? context_.streams : Streams(),
        sends ? stream : StreamCall::Options());
    const auto with_copy = [&copy](const TensorView& x, double sign) {
      std::vector<Summand> terms{{x}};
      if (const auto& before = copy.call.feedback().before)
        terms.push_back({view_of(*before, copy.x), sign});
      return terms;
    };
    if (sends) {
      subtracting_.push_back(Pass::single([&copy, difference, with_copy] {
        weighted_sum(difference.view(), with_copy(copy.x, -1));
      }));
    }
    concluding_.push_back(Pass::single([&copy, difference, with_copy] {
      const TensorView after = view_of(*copy.call.feedback().after, copy.x);
      weighted_sum(after, with_copy(difference.view(), 1));
      copy.finite = all_finite(after);
    }));
    const Range all{0, values.count()};
    return shipping_.add(*operation_, matrix, std::vector(sends, Shipping::Piece{&matrix, all}),
                         {all});
  }

  const PlanContext& context_;
  const Exchange& exchange_;
  const int rank_;
  Plan operation_ = std::make_unique<Operation>();
  std::shared_ptr<Mix> mix_ = std::make_shared<Mix>();
  std::set<std::string> keys_;
  std::map<std::pair<int, int>, std::string> contents_;

  bool by_edge_ = false;
  Members exact_;
  std::map<Route, Members> feeds_;
  Shipping shipping_;
  low_rank::Passes subtracting_;
  low_rank::Passes concluding_;
};

}  // namespace

Codec fitted(const Codec& codec, const TensorView& x) {
  const bool empty = x.shape().empty() || x.count() == 0;
  const std::size_t columns = empty ? 1 : x.count() / x.shape().front();
  return codec.without_feedback().with_columns(columns).for_matrix(x.count());
}

Item::Item(Part part, std::size_t position, const std::map<std::pair<int, int>, Policy>& edges)
    : request(part, position) {
  for (const auto& [edge, policy] : edges) {
    part.codec = policy;
    edge_codecs[edge] = Request(part, position).codec;
  }
}

const Codec& Item::codec_on(int from, int to) const {
  const auto found = edge_codecs.find({from, to});
  return found != edge_codecs.end() ? found->second : request.codec;
}

bool Item::lossy() const {
  return !request.codec.exact() ||
         std::ranges::any_of(edge_codecs, [](const auto& edge) { return !edge.second.exact(); });
}

Plan plan_average(const PlanContext& context, std::vector<Item> items, const Exchange& exchange) {
  Averaging averaging(context, exchange);
  for (Item& item : items) averaging.add(std::move(item));
  return averaging.finish();
}

}  // namespace thinwire::gossip
