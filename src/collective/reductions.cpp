// The plans of all-reduce and reduce-scatter.

#include <map>

#include "collective/factored.h"
#include "core/bytes.h"
#include "core/require.h"

namespace thinwire {
namespace {

bool is_sum_or_mean(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kMean; }

// Checks that the reduce op suits each part's dtype and codecs, and returns an empty planner.
Planner begin_reduction(const PlanContext& context, std::string_view name,
                        const std::vector<ResolvedPart>& parts, const ReduceOptions& options) {
  constexpr std::string_view kOps[] = {"sum", "mean", "min", "max"};
  const ReduceOp op = options.op;
  for (const ResolvedPart& part : parts) {
    if (!is_sum_or_mean(op)) {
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

StepSpec reduction_spec(ReduceOp op, int size) {
  return {.combine = op == ReduceOp::kMin   ? Combine::kMin
                     : op == ReduceOp::kMax ? Combine::kMax
                                            : Combine::kSum,
          .divisor = op == ReduceOp::kMean ? size : 1,
          .store = true};
}

// Checks that no part's `out` overlaps the memory of another part.
void check_outputs_disjoint(const std::deque<OpTensor>& tensors) {
  constexpr std::string_view kMessage = "each out must lie wholly apart from the other tensors";
  std::map<std::intptr_t, const OpTensor*> by_end;
  const auto check = [&](const TensorView& view, const OpTensor& owner) {
    for (auto next = by_end.upper_bound(view.extent().first);
         next != by_end.end() && next->second->user_out().overlaps(view); ++next) {
      require(next->second == &owner, kMessage);
    }
  };
  for (const OpTensor& tensor : tensors) {
    check(tensor.user_out(), tensor);
    if (tensor.user_out().count() > 0) by_end.emplace(tensor.user_out().extent().second, &tensor);
  }
  for (const OpTensor& tensor : tensors) check(tensor.user_x(), tensor);
}

// No rank sees the whole result of a reduce-scatter. So each rank tells the others which tensors
// stayed finite, and an overflow on any rank leaves the tensor's residual unchanged on all.
void exchange_finite_flags(Planner& planner, int rank) {
  std::deque<OpTensor>& tensors = planner.operation().tensors;
  const auto send_flags = [&tensors](auto /*messages*/, const BufferPool& pool) {
    Buffer flags = pool.allocate(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i)
      store<std::uint8_t>(flags.data() + i, tensors[i].finite);
    return flags;
  };
  const auto receive_flags = [&tensors](std::span<const Buffer> messages, auto& /*pool*/) {
    for (const Buffer& flags : messages) {
      ByteReader reader(flags.bytes(), "list of finiteness flags");
      for (OpTensor& tensor : tensors) tensor.finite &= reader.get<std::uint8_t>() != 0;
    }
    return Buffer();
  };
  const std::vector<int> others = planner.ranks_except({rank});
  auto& stages = planner.operation().stages;
  stages.push_back({.loops = {{.to = others, .out = kResults, .iterations = 1, .run = send_flags}},
                    .fence = true});
  stages.push_back(
      {.loops = {{.from = others, .in = kResults, .iterations = 1, .run = receive_flags}}});
}

}  // namespace

Range scattered_range(std::size_t count, int rank, int size) {
  const std::size_t length = ceil_div(count, size);
  const std::size_t first = std::min(rank * length, count);
  return {first, std::min(length, count - first)};
}

Plan plan_all_reduce(const PlanContext& context, std::vector<ResolvedPart> parts,
                     const ReduceOptions& options) {
  Planner planner = begin_reduction(context, "all_reduce", parts, options);
  for (ResolvedPart& part : parts) {
    check_in_place(part);
    planner.add(std::move(part), {.reduces = true, .sums = is_sum_or_mean(options.op)});
  }
  FactorReduction factors(planner, context, options.op);
  planner.all_reduce(reduction_spec(options.op, context.size));
  factors.finish([](const OpTensor& tensor) { return Range{0, tensor.x.count()}; });
  return planner.finish();
}

Plan plan_reduce_scatter(const PlanContext& context, std::vector<ResolvedPart> parts,
                         const ReduceOptions& options) {
  require(!options.reply_codec, "reduce_scatter sends no result back, and so takes no reply_codec");
  const int size = context.size;
  // In an 8-bit residual, each rank's slice begins on a block boundary.
  const auto stride = [size](const auto& part) {
    const auto feedback = part.codec.has_feedback() ? part.codec.feedback() : part.local.feedback();
    return round_up(ceil_div(part.x.count(), size),
                    feedback && feedback->bits == 8 ? Residual::kBlock : 1);
  };
  Planner planner = begin_reduction(context, "reduce_scatter", parts, options);
  bool feedback = false;
  for (ResolvedPart& part : parts) {
    const Range own = scattered_range(part.x.count(), context.rank, size);
    check_output(part, own.count);
    require(
        is_view_at(*part.out, part.x, own.first) || !part.out->overlaps(part.x),
        "out must be this rank's own slice of the input, or lie wholly apart from it in memory");
    const bool needs_residual =
        (part.codec.has_feedback() && !part.codec.low_rank()) || part.local.has_feedback();
    feedback = feedback || needs_residual;
    const std::size_t residual_count =
        stride(part) > ceil_div(part.x.count(), size) ? size * stride(part) : part.x.count();
    planner.add(
        std::move(part),
        {.residual_count = residual_count, .reduces = true, .sums = is_sum_or_mean(options.op)});
  }
  check_outputs_disjoint(planner.operation().tensors);
  const Ownership slices = [=](int rank) {
    return [=](const OpTensor& tensor) {
      const Range range = scattered_range(tensor.x.count(), rank, size);
      return Slice{range.count, range.first, 0, range.count == 0 ? 0 : rank * stride(tensor), rank};
    };
  };
  FactorReduction factors(planner, context, options.op);
  planner.reduce_to_owners(slices, {}, reduction_spec(options.op, size));
  factors.finish([&](const OpTensor& tensor) {
    return scattered_range(tensor.x.count(), context.rank, size);
  });
  if (feedback) exchange_finite_flags(planner, context.rank);
  return planner.finish();
}

}  // namespace thinwire
