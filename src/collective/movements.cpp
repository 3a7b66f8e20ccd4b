// The collectives that move values and combine none.

#include <numeric>

#include "collective/factored.h"
#include "core/bytes.h"
#include "core/random.h"
#include "core/require.h"

namespace thinwire {
namespace {

std::size_t row_length(const TensorView& x) {
  require(!x.shape().empty(), "a scalar has no first axis to divide along");
  return count_of(Shape(x.shape().begin() + 1, x.shape().end()));
}

// Checks sizes that count rows of `x`, and returns the shape of all those rows together.
Shape shape_of_all(const TensorView& x, const Sizes& sizes, std::size_t expected) {
  require(sizes.size() == expected, cat("there must be ", expected, " sizes, not ", sizes.size()));
  Shape shape = x.shape();
  row_length(x);
  shape[0] = 0;
  for (const std::size_t rows : sizes) {
    require(rows <= kMaxValues, "a size is too large");
    shape[0] += static_cast<std::int64_t>(rows);
    count_of(shape);
  }
  return shape;
}

std::string describe(const Sizes& sizes) {
  if (sizes.size() <= 64) return sizes.empty() ? "" : cat(" with sizes [", join(sizes), "]");
  return cat(" with sizes whose hash is ", hash(text_of(std::as_bytes(std::span(sizes)))));
}

void check_rows(const TensorView& x, std::size_t rows) {
  require(static_cast<std::size_t>(x.shape()[0]) == rows,
          cat("the sizes give this rank ", rows, " rows, and its tensor has ", x.shape()[0]));
}

// Under "lowrank", each piece of an all-to-all is a matrix with a stream of its own. The slices
// become those of the payloads.
void ship_pieces(const PlanContext& context, Operation& operation, const std::string& key,
                 Shipping& shipping, std::vector<Slice>& outgoing, std::vector<Slice>& incoming) {
  Member& whole = operation.members.front();
  std::vector<Shipping::Piece> pieces;
  std::vector<Range> ranges;
  for (int peer = 0; peer < context.size; ++peer) {
    const std::size_t count = outgoing[peer].count;
    Request piece({whole.x, whole.codec, cat(key, " to ", peer), whole.out}, 0);
    StreamCall::next_codec(context.streams, piece.key, whole.codec, count);  // Checks its shape.
    Member& owner = operation.members.emplace_back(
        std::move(piece), context.streams,
        StreamCall::Options::of(whole.codec, count, 1, whole.x.place().device));
    pieces.push_back({&owner, {outgoing[peer].in_x, count}});
    ranges.push_back({incoming[peer].in_out, incoming[peer].count});
  }
  const auto& [sent, received] = *shipping.add(operation, whole, pieces, ranges).payloads;
  for (int peer = 0; peer < context.size; ++peer) {
    outgoing[peer] = {sent[peer].count, sent[peer].first, received[peer].first};
    incoming[peer] = {.count = received[peer].count, .in_out = received[peer].first};
  }
}

}  // namespace

Plan plan_broadcast(const PlanContext& context, Request part, int src) {
  const int rank = context.rank;
  check_rank(context, src);
  // The source too ends with what the others see, unless that is what it already has.
  const bool store = rank != src || part.out || !part.codec.exact();
  if (store) check_in_place(part);
  Planner plan(context, cat("broadcast from rank ", src));
  Member& member = plan.add(std::move(part),
                            rank == src ? Planner::Extras() : Planner::Extras{.residual_count = 0});
  member.writes = store;
  Shipping shipping;
  if (const Range all{0, member.x.count()}; member.cargo == Cargo::kMatrix) {
    shipping.add(plan.operation(), member, std::vector(rank == src, Shipping::Piece{&member, all}),
                 {all});
  }

  // The source sends one share to each other rank, which passes it on. So no link carries the
  // tensor more than once, however many ranks there are.
  const std::vector<int> relays = plan.ranks_but({src});
  const int shares = static_cast<int>(relays.size());
  if (shares == 0) plan.stage({}, {.own_place = 0, .store = store});
  for (int share = 0; share < shares; ++share) {
    const int relay = relays[share];
    const Slicing slicing = share_of(share, shares);
    if (rank == src) {
      plan.stage({.to = {relay}}, {.own_place = 0, .outgoing = Hop::kOut, .store = store}, slicing);
    } else if (rank == relay) {
      plan.stage({.from = {src}, .to = plan.ranks_but({src, rank}), .out = kResults},
                 {.store = true}, slicing);
    } else {
      plan.stage({.from = {relay}, .in = kResults}, {.store = true}, slicing);
    }
  }
  return shipping.wrap(plan.finish());
}

Plan plan_all_gather(const PlanContext& context, std::vector<Request> parts, const Sizes& sizes) {
  // Where each rank's values begin, in rows, or without sizes in whole tensors.
  Sizes starts(context.size + 1);
  for (int rank = 0; rank < context.size; ++rank) {
    starts[rank + 1] = starts[rank] + (rank < std::ssize(sizes) ? sizes[rank] : 1);
  }
  const auto unit = [even = sizes.empty()](const TensorView& x) {
    return even ? x.count() : row_length(x);
  };
  Planner plan(context, cat("all_gather", describe(sizes)));
  const auto slot = [starts, unit](const TensorView& x, int rank) {
    return Range{starts[rank] * unit(x), (starts[rank + 1] - starts[rank]) * unit(x)};
  };
  Shipping shipping;
  for (Request& part : parts) {
    Planner::Extras extras;
    if (!sizes.empty()) {
      extras.pieces = context.size;
      extras.shape = shape_of_all(part.x, sizes, context.size);
      check_rows(part.x, sizes[context.rank]);
    }
    check_output(part, starts.back() * unit(part.x));
    require(lies_at(part.x, *part.out, starts[context.rank] * unit(part.x)) ||
                !part.out->overlaps(part.x),
            "the input must be this rank's own slot of out, or lie wholly apart from it in memory");
    Member& member = plan.add(std::move(part), extras);
    if (member.cargo != Cargo::kMatrix) continue;
    std::vector<Range> incoming(context.size);
    for (int rank = 0; rank < context.size; ++rank) incoming[rank] = slot(member.x, rank);
    shipping.add(plan.operation(), member, {{&member, {0, member.x.count()}}}, incoming);
  }
  const Ownership slots = [&](int rank) {
    return [slot, rank](const Member& member) {
      const Range range = member.payloads ? member.payloads->received[rank] : slot(member.x, rank);
      return Slice{.count = range.count, .in_out = range.first};
    };
  };
  plan.stage(plan.to_everyone(), {.own_place = 0, .outgoing = Hop::kOut, .store = true},
             slots(context.rank));
  plan.spread_from_owners(slots, Hop::kOut);
  return shipping.wrap(plan.finish());
}

Plan plan_all_to_all(const PlanContext& context, Request part, const Sizes& sizes) {
  const int rank = context.rank;
  const int size = context.size;
  const std::size_t row = row_length(part.x);
  const auto own_rows = static_cast<std::size_t>(part.x.shape()[0]);
  const bool low_rank = part.codec.low_rank() != nullptr;
  Planner::Extras extras{
      .residual_count = 0, .shape = part.x.shape(), .pieces = std::size_t{1} * size};
  if (sizes.empty()) {
    require(own_rows % size == 0, cat("a first axis of ", own_rows, " does not divide among ", size,
                                      " ranks: pass sizes"));
  } else {
    require(!part.codec.has_feedback(),
            "with sizes, values have no fixed place for a residual: use a codec without feedback");
    extras.pieces *= size;
    extras.shape = shape_of_all(part.x, sizes, extras.pieces);
    const auto own = std::span(sizes).subspan(rank * size, size);
    check_rows(part.x, std::reduce(own.begin(), own.end()));
  }
  const auto values = [&](int from, int to) {
    return row * (sizes.empty() ? own_rows / size : sizes[from * size + to]);
  };

  std::vector<Slice> outgoing;
  std::vector<Slice> incoming;
  std::size_t sent = 0;
  std::size_t received = 0;
  for (int peer = 0; peer < size; ++peer) {
    outgoing.push_back({values(rank, peer), sent, received, *extras.residual_count, peer});
    incoming.push_back({.count = values(peer, rank), .in_out = received});
    sent += values(rank, peer);
    received += values(peer, rank);
    if (!low_rank) *extras.residual_count += round_up(values(rank, peer), Residual::kBlock);
  }
  check_output(part, received);
  require(!part.out->overlaps(part.x), "out must lie wholly apart from the input in memory");

  Planner plan(context, cat("all_to_all", describe(sizes)));
  const std::string key = part.key;
  Member& member = plan.add(std::move(part), extras);
  Shipping shipping;
  if (member.cargo == Cargo::kMatrix)
    ship_pieces(context, plan.operation(), key, shipping, outgoing, incoming);
  const auto just = [](Slice slice) { return [slice](const Member&) { return slice; }; };
  for (int distance = 1; distance < size; ++distance) {
    const int peer = (rank + distance) % size;
    plan.stage({.to = {peer}}, {.own_place = 0, .outgoing = Hop::kOut}, just(outgoing[peer]));
    plan.stage({.from = {peer}}, {.store = true}, just(incoming[peer]));
  }
  plan.stage({}, {.own_place = 0, .store = true}, just(outgoing[rank]));
  return shipping.wrap(plan.finish());
}

// Agreeing on the description is already a barrier.
Plan plan_barrier(const PlanContext& context, const std::string& title) {
  return Planner(context, title).finish();
}

}  // namespace thinwire
