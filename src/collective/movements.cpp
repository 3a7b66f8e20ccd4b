// The collectives that move values without reducing them: broadcast, all-gather, all-to-all and
// barrier.

#include <numeric>

#include "collective/factored.h"
#include "core/bytes.h"
#include "core/random.h"
#include "core/require.h"

namespace thinwire {
namespace {

std::size_t row_length(const TensorView& x) {
  require(!x.shape().empty(), "a scalar has no first dimension to divide along");
  return count_of(Shape(x.shape().begin() + 1, x.shape().end()));
}

// Validates sizes that count rows of `x`, and returns the shape of all those rows together.
Shape concatenated_shape(const TensorView& x, const Sizes& sizes, std::size_t expected) {
  require(sizes.size() == expected, cat("there must be ", expected, " sizes, not ", sizes.size()));
  Shape shape = x.shape();
  row_length(x);  // Throws for a scalar.
  shape[0] = 0;
  for (const std::size_t rows : sizes) {
    require(rows <= kMaxValues, "a size is too large");
    shape[0] += static_cast<std::int64_t>(rows);
    count_of(shape);  // Throws if the shape is too large.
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

// Under "lowrank", each piece of an all-to-all is a matrix with its own codec state. Replaces the
// slices by those of the pieces' payloads.
void add_low_rank_pieces(const PlanContext& context, Operation& operation, const std::string& key,
                         FactorTransfer& transfer, std::vector<Slice>& outgoing,
                         std::vector<Slice>& incoming) {
  OpTensor& matrix = operation.tensors.front();
  std::vector<FactorTransfer::Piece> pieces;
  std::vector<Range> ranges;
  for (int peer = 0; peer < context.size; ++peer) {
    const std::size_t count = outgoing[peer].count;
    ResolvedPart piece({matrix.x, matrix.codec, cat(key, " to ", peer), matrix.out}, 0);
    // Throws if the piece's codec state is for another shape.
    StreamCall::next_codec(context.streams, piece.key, matrix.codec, count);
    OpTensor& owner = operation.tensors.emplace_back(
        std::move(piece), context.streams,
        StreamCall::Options::of(matrix.codec, count, 1, matrix.x.place().device));
    pieces.push_back({&owner, {outgoing[peer].x_offset, count}});
    ranges.push_back({incoming[peer].out_offset, incoming[peer].count});
  }
  const auto& [sent, received] = *transfer.add(operation, matrix, pieces, ranges).payloads;
  for (int peer = 0; peer < context.size; ++peer) {
    outgoing[peer] = {sent[peer].count, sent[peer].first, received[peer].first};
    incoming[peer] = {.count = received[peer].count, .out_offset = received[peer].first};
  }
}

}  // namespace

Plan plan_broadcast(const PlanContext& context, ResolvedPart part, int src) {
  const int rank = context.rank;
  check_rank(context, src);
  // The source also stores what the others decode, unless it already has exactly those values.
  const bool store = rank != src || part.out || !part.codec.exact();
  if (store) check_in_place(part);
  Planner planner(context, cat("broadcast from rank ", src));
  OpTensor& tensor =
      planner.add(std::move(part), rank == src ? Planner::TensorOptions()
                                               : Planner::TensorOptions{.residual_count = 0});
  tensor.writes = store;
  FactorTransfer transfer;
  if (const Range all{0, tensor.x.count()}; tensor.kind == PayloadKind::kMatrix) {
    transfer.add(planner.operation(), tensor,
                 std::vector(rank == src, FactorTransfer::Piece{&tensor, all}), {all});
  }

  // The source sends one shard to each other rank, which relays it to the rest. So no link carries
  // the tensor more than once, however many ranks there are.
  const std::vector<int> relays = planner.ranks_except({src});
  const int shards = static_cast<int>(relays.size());
  if (shards == 0) planner.add_stage({}, {.own_index = 0, .store = store});
  for (int shard = 0; shard < shards; ++shard) {
    const int relay = relays[shard];
    const Slicing slicing = shard_of(shard, shards);
    if (rank == src) {
      planner.add_stage({.to = {relay}}, {.own_index = 0, .outgoing = Hop::kSend, .store = store},
                        slicing);
    } else if (rank == relay) {
      planner.add_stage({.from = {src}, .to = planner.ranks_except({src, rank}), .out = kResults},
                        {.store = true}, slicing);
    } else {
      planner.add_stage({.from = {relay}, .in = kResults}, {.store = true}, slicing);
    }
  }
  return transfer.wrap(planner.finish());
}

Plan plan_all_gather(const PlanContext& context, std::vector<ResolvedPart> parts,
                     const Sizes& sizes) {
  // Where each rank's values begin: in rows, or in whole tensors if there are no sizes.
  Sizes starts(context.size + 1);
  for (int rank = 0; rank < context.size; ++rank) {
    starts[rank + 1] = starts[rank] + (rank < std::ssize(sizes) ? sizes[rank] : 1);
  }
  // The number of values in one such row or tensor.
  const auto unit = [even = sizes.empty()](const TensorView& x) {
    return even ? x.count() : row_length(x);
  };
  Planner planner(context, cat("all_gather", describe(sizes)));
  const auto slot = [starts, unit](const TensorView& x, int rank) {
    return Range{starts[rank] * unit(x), (starts[rank + 1] - starts[rank]) * unit(x)};
  };
  FactorTransfer transfer;
  for (ResolvedPart& part : parts) {
    Planner::TensorOptions options;
    if (!sizes.empty()) {
      options.pieces = context.size;
      options.shape = concatenated_shape(part.x, sizes, context.size);
      check_rows(part.x, sizes[context.rank]);
    }
    check_output(part, starts.back() * unit(part.x));
    require(is_view_at(part.x, *part.out, starts[context.rank] * unit(part.x)) ||
                !part.out->overlaps(part.x),
            "the input must be this rank's own slot of out, or lie wholly apart from it in memory");
    OpTensor& tensor = planner.add(std::move(part), options);
    if (tensor.kind != PayloadKind::kMatrix) continue;
    std::vector<Range> incoming(context.size);
    for (int rank = 0; rank < context.size; ++rank) incoming[rank] = slot(tensor.x, rank);
    transfer.add(planner.operation(), tensor, {{&tensor, {0, tensor.x.count()}}}, incoming);
  }
  const Ownership slots = [&](int rank) {
    return [slot, rank](const OpTensor& tensor) {
      const Range range = tensor.payloads ? tensor.payloads->received[rank] : slot(tensor.x, rank);
      return Slice{.count = range.count, .out_offset = range.first};
    };
  };
  planner.add_stage(planner.route_to_all(), {.own_index = 0, .outgoing = Hop::kSend, .store = true},
                    slots(context.rank));
  planner.gather_from_owners(slots, Hop::kSend);
  return transfer.wrap(planner.finish());
}

Plan plan_all_to_all(const PlanContext& context, ResolvedPart part, const Sizes& sizes) {
  const int rank = context.rank;
  const int size = context.size;
  const std::size_t row = row_length(part.x);
  const auto own_rows = static_cast<std::size_t>(part.x.shape()[0]);
  const bool low_rank = part.codec.low_rank() != nullptr;
  Planner::TensorOptions options{
      .residual_count = 0, .shape = part.x.shape(), .pieces = std::size_t{1} * size};
  if (sizes.empty()) {
    require(own_rows % size == 0, cat("a first dimension of ", own_rows, " does not divide among ",
                                      size, " ranks: pass sizes"));
  } else {
    require(!part.codec.has_feedback(),
            "with sizes, values have no fixed place for a residual: use a codec without feedback");
    options.pieces *= size;
    options.shape = concatenated_shape(part.x, sizes, options.pieces);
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
    outgoing.push_back({values(rank, peer), sent, received, *options.residual_count, peer});
    incoming.push_back({.count = values(peer, rank), .out_offset = received});
    sent += values(rank, peer);
    received += values(peer, rank);
    if (!low_rank) *options.residual_count += round_up(values(rank, peer), Residual::kBlock);
  }
  check_output(part, received);
  require(!part.out->overlaps(part.x), "out must lie wholly apart from the input in memory");

  Planner planner(context, cat("all_to_all", describe(sizes)));
  const std::string key = part.key;
  OpTensor& tensor = planner.add(std::move(part), options);
  FactorTransfer transfer;
  if (tensor.kind == PayloadKind::kMatrix)
    add_low_rank_pieces(context, planner.operation(), key, transfer, outgoing, incoming);
  const auto fixed_slice = [](Slice slice) { return [slice](const OpTensor&) { return slice; }; };
  for (int distance = 1; distance < size; ++distance) {
    const int peer = (rank + distance) % size;
    planner.add_stage({.to = {peer}}, {.own_index = 0, .outgoing = Hop::kSend},
                      fixed_slice(outgoing[peer]));
    planner.add_stage({.from = {peer}}, {.store = true}, fixed_slice(incoming[peer]));
  }
  planner.add_stage({}, {.own_index = 0, .store = true}, fixed_slice(outgoing[rank]));
  return transfer.wrap(planner.finish());
}

// A barrier needs no stages of its own, because the scheduler makes the ranks exchange and compare
// the descriptions of every collective.
Plan plan_barrier(const PlanContext& context, const std::string& title) {
  return Planner(context, title).finish();
}

}  // namespace thinwire
