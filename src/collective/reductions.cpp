#include <map>

#include "collective/factored.h"
#include "core/bytes.h"
#include "core/require.h"

namespace thinwire {
namespace {

bool sums(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kMean; }

Planner begin(const PlanContext& context, std::string_view name, const std::vector<Request>& parts,
              const ReduceOptions& options) {
  constexpr std::string_view kOps[] = {"sum", "mean", "min", "max"};
  const ReduceOp op = options.op;
  for (const Request& part : parts) {
    if (!sums(op)) {
      require(part.codec.low_rank() == nullptr, "lowrank can only take a sum or a mean");
      require(
          !part.codec.has_feedback() && !part.reply.has_feedback() && !part.local.has_feedback(),
          "errors do not add up in a minimum or maximum: use a codec without feedback");
      continue;
    }
    require(part.x.dtype() != DType::kBool, "booleans have no sum: convert them to integers");
    require(op == ReduceOp::kSum || is_floating(part.x.dtype()),
            "integers have no exact mean: take their sum");
  }
  return {context, cat(name, " (", kOps[static_cast<int>(op)], ")"), options.loss_scale};
}

Recipe reducing(ReduceOp op, int size) {
  return {.combine = op == ReduceOp::kMin   ? Combine::kMin
                     : op == ReduceOp::kMax ? Combine::kMax
                                            : Combine::kSum,
          .divisor = op == ReduceOp::kMean ? size : 1,
          .store = true};
}

// No part's `out` may meet the memory of another part.
void check_outputs_apart(const std::deque<Member>& members) {
  constexpr std::string_view kComplaint = "each out must lie wholly apart from the other tensors";
  std::map<std::intptr_t, const Member*> by_end;
  const auto check = [&](const TensorView& view, const Member& owner) {
    for (auto next = by_end.upper_bound(view.extent().first);
         next != by_end.end() && next->second->given_out().overlaps(view); ++next) {
      require(next->second == &owner, kComplaint);
    }
  };
  for (const Member& member : members) {
    check(member.given_out(), member);
    if (member.given_out().count() > 0) by_end.emplace(member.given_out().extent().second, &member);
  }
  for (const Member& member : members) check(member.given_x(), member);
}

// No rank sees the whole of a scattered result. So that an overflow anywhere leaves every residual
// as it was, each tells the others which tensors stayed finite.
void share_verdicts(Planner& plan, int rank) {
  std::deque<Member>& members = plan.operation().members;
  const auto tell = [&members](auto /*messages*/, const BufferPool& pool) {
    Buffer flags = pool.allocate(members.size());
    for (std::size_t i = 0; i < members.size(); ++i)
      store<std::uint8_t>(flags.data() + i, members[i].finite);
    return flags;
  };
  const auto hear = [&members](std::span<const Buffer> messages, auto& /*pool*/) {
    for (const Buffer& flags : messages) {
      ByteReader reader(flags.bytes(), "list of verdicts");
      for (Member& member : members) member.finite &= reader.get<std::uint8_t>() != 0;
    }
    return Buffer();
  };
  const std::vector<int> others = plan.ranks_but({rank});
  auto& stages = plan.operation().stages;
  stages.push_back(
      {.legs = {{.to = others, .out = kResults, .turns = 1, .run = tell}}, .fence = true});
  stages.push_back({.legs = {{.from = others, .in = kResults, .turns = 1, .run = hear}}});
}

}  // namespace

Range scattered_range(std::size_t count, int rank, int size) {
  const std::size_t length = ceil_div(count, size);
  const std::size_t first = std::min(rank * length, count);
  return {first, std::min(length, count - first)};
}

Plan plan_all_reduce(const PlanContext& context, std::vector<Request> parts,
                     const ReduceOptions& options) {
  Planner plan = begin(context, "all_reduce", parts, options);
  for (Request& part : parts) {
    check_in_place(part);
    plan.add(std::move(part), {.reduces = true, .sums = sums(options.op)});
  }
  FactorReduction factors(plan, context, options.op);
  plan.all_reduce(reducing(options.op, context.size));
  factors.finish([](const Member& member) { return Range{0, member.x.count()}; });
  return plan.finish();
}

Plan plan_reduce_scatter(const PlanContext& context, std::vector<Request> parts,
                         const ReduceOptions& options) {
  require(!options.reply_codec, "reduce_scatter has no way back, and so takes no reply_codec");
  const int size = context.size;
  // In a residual of 8 bits, each rank's slice begins on a block of its own.
  const auto stride = [size](const auto& part) {
    const auto feedback = part.codec.has_feedback() ? part.codec.feedback() : part.local.feedback();
    return round_up(ceil_div(part.x.count(), size),
                    feedback && feedback->bits == 8 ? Residual::kBlock : 1);
  };
  Planner plan = begin(context, "reduce_scatter", parts, options);
  bool feedback = false;
  for (Request& part : parts) {
    const Range own = scattered_range(part.x.count(), context.rank, size);
    check_output(part, own.count);
    require(
        lies_at(*part.out, part.x, own.first) || !part.out->overlaps(part.x),
        "out must be this rank's own slice of the input, or lie wholly apart from it in memory");
    const bool asks =
        (part.codec.has_feedback() && !part.codec.low_rank()) || part.local.has_feedback();
    feedback = feedback || asks;
    const std::size_t residual_count =
        stride(part) > ceil_div(part.x.count(), size) ? size * stride(part) : part.x.count();
    plan.add(std::move(part),
             {.residual_count = residual_count, .reduces = true, .sums = sums(options.op)});
  }
  check_outputs_apart(plan.operation().members);
  const Ownership slices = [=](int rank) {
    return [=](const Member& member) {
      const Range range = scattered_range(member.x.count(), rank, size);
      return Slice{range.count, range.first, 0, range.count == 0 ? 0 : rank * stride(member), rank};
    };
  };
  FactorReduction factors(plan, context, options.op);
  plan.reduce_to_owners(slices, {}, reducing(options.op, size));
  factors.finish(
      [&](const Member& member) { return scattered_range(member.x.count(), context.rank, size); });
  if (feedback) share_verdicts(plan, context.rank);
  return plan.finish();
}

}  // namespace thinwire
