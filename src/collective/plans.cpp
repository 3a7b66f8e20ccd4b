#include "collective/plans.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "collective/chunks.h"
#include "core/text.h"

namespace thinwire {
namespace {

constexpr std::size_t kMaxKeyLength = 1024;
// Up to this many bytes sent, a second trip costs more than sending everything to everyone.
constexpr std::size_t kGatherBytes = 32768;

void require(bool condition, std::string_view complaint) {
  if (!condition) throw std::invalid_argument(std::string(complaint));
}

void check_output(const Request& part) {
  if (!part.out) return part.x.check_writable();
  if (part.out->dtype() != part.x.dtype() || part.out->shape() != part.x.shape()) {
    throw std::invalid_argument(cat("out is ", describe(part.out->dtype(), part.out->shape()),
                                    ", and the input is ",
                                    describe(part.x.dtype(), part.x.shape())));
  }
  part.out->check_writable();
  require(part.out->aliases(part.x) || !part.out->overlaps(part.x),
          "out must be the input itself, or lie wholly apart from it in memory");
}

class Planner {
 public:
  Planner(const PlanContext& context, std::string title, float loss_scale = 1)
      : context_(context), loss_scale_(loss_scale) {
    if (context.chunk_bytes != GroupOptions().chunk_bytes) {
      title += cat(" in chunks of ", context.chunk_bytes, " bytes");
    }
    operation_->description = std::move(title);
  }

  // A rank that never `encodes` keeps no residual.
  void add(Request part, bool encodes = true) {
    auto feedback = part.codec.has_feedback() ? part.codec.feedback() : part.reply.feedback();
    require(!part.reply.has_feedback() || part.reply.feedback() == feedback,
            "codec and reply_codec share one residual: give both the same +ef options");
    require(part.key.size() <= kMaxKeyLength, "a key has at most 1024 bytes");
    require(!feedback || !part.key.empty(),
            "a codec with feedback keeps a residual for each tensor: name this one with a key");
    require(!feedback || keys_.insert(part.key).second, "two tensors have the same key");

    std::string& description = operation_->description;
    description +=
        cat("\n", describe(part.x.dtype(), part.x.shape()), " with codec ", part.codec.name());
    if (part.reply != part.codec) description += cat(" and reply codec ", part.reply.name());
    if (!part.key.empty())
      description += cat(" under key '", printable(part.key, kMaxKeyLength), "'");
    require(description.size() <= Frame::kMaxSize, "there are too many tensors for one operation");

    part.codec = part.codec.scaled(loss_scale_);
    part.reply = part.reply.scaled(loss_scale_);
    if (context_.size == 1) part.codec = part.reply = Codec();  // Nothing travels, or need be lost.
    if (context_.size == 1 || !encodes) feedback.reset();
    const StreamCall::Options stream{part.x.count(), feedback, loss_scale_};
    operation_->members.emplace_back(std::move(part), context_.streams, stream);
  }

  const std::deque<Member>& members() const { return operation_->members; }

  // All ranks, without the ones given.
  std::vector<int> ranks_but(std::initializer_list<int> left_out) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < context_.size; ++rank) {
      if (std::ranges::find(left_out, rank) == left_out.end()) ranks.push_back(rank);
    }
    return ranks;
  }

  // Adds `route` as a stage that applies `recipe` to each chunk of one share of the members. If the
  // recipe encodes nothing, the stage passes on the message that it got.
  void stage(Stage route, Recipe recipe, int share = 0, int shares = 1) {
    Cutter cutter(operation_->members, share, shares, context_.chunk_bytes);
    route.turns = cutter.chunks_left();
    route.run = [cutter, recipe](std::span<const Buffer> messages, const BufferPool& pool) mutable {
      const Buffer encoded = process(cutter.next(), recipe, messages, pool);
      return recipe.outgoing || messages.empty() ? encoded : messages.front();
    };
    operation_->stages.push_back(std::move(route));
  }

  std::unique_ptr<Operation> finish() { return std::move(operation_); }

 private:
  const PlanContext& context_;
  float loss_scale_;
  std::set<std::string> keys_;
  std::unique_ptr<Operation> operation_ = std::make_unique<Operation>();
};

// A lossy tensor's plan depends on the group's size alone, so its result does not change with the
// tensors that share its operation. Exact ones get the same bits either way.
bool should_gather(const std::deque<Member>& members, int size) {
  if (size <= 2) {
    return std::ranges::all_of(members, [](const Member& m) { return m.codec == m.reply; });
  }
  std::size_t bytes = 0;
  for (const Member& member : members) {
    if (!member.codec.exact() || !member.reply.exact()) return false;
    bytes += member.x.size_bytes();
  }
  return bytes <= kGatherBytes / (size - 1);
}

}  // namespace

Request::Request(Part part, std::size_t position, const std::optional<Policy>& reply_codec)
    : x(std::move(part.x)), out(std::move(part.out)), key(std::move(part.key)) {
  const TensorInfo info{x.dtype(), x.shape(), key, position, part.role};
  codec = part.codec.use(info).for_dtype(x.dtype());
  reply = reply_codec ? reply_codec->use(info).for_dtype(x.dtype()) : codec;
}

std::unique_ptr<Operation> plan_all_reduce(const PlanContext& context, std::vector<Request> parts,
                                           const ReduceOptions& options) {
  const bool mean = options.op == ReduceOp::kMean;
  require(std::isfinite(options.loss_scale) && options.loss_scale > 0,
          "the loss scale must be positive and finite");
  require(context.streams.belongs_to(context.rank, context.size),
          "the streams were made for another rank or group size");
  Planner plan(context, mean ? "all_reduce (mean)" : "all_reduce (sum)", options.loss_scale);
  for (Request& part : parts) {
    require(part.x.dtype() != DType::kBool, "booleans have no sum: convert them to integers");
    require(!mean || is_floating(part.x.dtype()), "integers have no exact mean: take their sum");
    check_output(part);
    plan.add(std::move(part));
  }

  const int rank = context.rank;
  const int size = context.size;
  const int divisor = mean ? size : 1;
  if (should_gather(plan.members(), size)) {
    // Everyone adds up everyone's bytes, its own included: one trip and one lossy step.
    plan.stage({.to = plan.ranks_but({})}, {.own_place = 0, .outgoing = Hop::kOut});
    plan.stage({.from = plan.ranks_but({})}, {.divisor = divisor, .slot = 0});
    return plan.finish();
  }

  // Each rank reduces one share, and takes its own result from the bytes that it sends back.
  const std::vector<int> others = plan.ranks_but({rank});
  for (int distance = 1; distance < size; ++distance) {
    const int owner = (rank + distance) % size;  // So that all do not start on the same one.
    plan.stage({.to = {owner}}, {.own_place = 0, .outgoing = Hop::kOut}, owner, size);
  }
  plan.stage({.from = others, .to = others, .out = kResults},
             {.own_place = rank, .divisor = divisor, .outgoing = Hop::kBack, .slot = 0}, rank,
             size);
  for (const int owner : others) {
    plan.stage({.from = {owner}, .in = kResults}, {.incoming = Hop::kBack, .slot = 0}, owner, size);
  }
  return plan.finish();
}

std::unique_ptr<Operation> plan_broadcast(const PlanContext& context, Request part, int src) {
  const int rank = context.rank;
  if (src < 0 || src >= context.size) {
    throw std::invalid_argument(cat("there is no rank ", src, " in a group of ", context.size));
  }
  // The source too ends with what the others see, unless that is what it already has.
  std::optional<int> slot = 0;
  if (rank == src && !part.out && part.codec.exact()) slot.reset();
  if (slot) check_output(part);
  Planner plan(context, cat("broadcast from rank ", src));
  plan.add(std::move(part), /*encodes=*/rank == src);

  // The source sends one share to each other rank, which passes it on. So no link carries the
  // tensor more than once, however many ranks there are.
  const std::vector<int> relays = plan.ranks_but({src});
  const int shares = static_cast<int>(relays.size());
  if (shares == 0) plan.stage({}, {.own_place = 0, .slot = slot});
  for (int share = 0; share < shares; ++share) {
    const int relay = relays[share];
    if (rank == src) {
      plan.stage({.to = {relay}}, {.own_place = 0, .outgoing = Hop::kOut, .slot = slot}, share,
                 shares);
    } else if (rank == relay) {
      plan.stage({.from = {src}, .to = plan.ranks_but({src, rank}), .out = kResults}, {.slot = 0},
                 share, shares);
    } else {
      plan.stage({.from = {relay}, .in = kResults}, {.slot = 0}, share, shares);
    }
  }
  return plan.finish();
}

std::unique_ptr<Operation> plan_all_gather(const PlanContext& context, Request part) {
  require(part.out.has_value(), "all_gather needs an out");
  const TensorView& x = part.x;
  const TensorView& out = *part.out;
  if (out.dtype() != x.dtype() || out.count() != x.count() * context.size) {
    throw std::invalid_argument(cat("out is ", describe(out.dtype(), out.shape()),
                                    ", and must hold ", context.size, " times ",
                                    describe(x.dtype(), x.shape())));
  }
  out.check_writable();
  const bool in_own_slot =
      x.contiguous() && out.contiguous() && x.data() == out.data() + context.rank * x.size_bytes();
  require(in_own_slot || !out.overlaps(x),
          "the input must be this rank's own slot of out, or lie wholly apart from it in memory");

  Planner plan(context, "all_gather");
  plan.add(std::move(part));
  const std::vector<int> others = plan.ranks_but({context.rank});
  plan.stage({.to = others}, {.own_place = 0, .outgoing = Hop::kOut, .slot = context.rank});
  for (const int peer : others) plan.stage({.from = {peer}}, {.slot = peer});
  return plan.finish();
}

std::unique_ptr<Operation> plan_barrier() {
  // Agreeing on the description is already a barrier.
  auto operation = std::make_unique<Operation>();
  operation->description = "barrier";
  return operation;
}

}  // namespace thinwire
