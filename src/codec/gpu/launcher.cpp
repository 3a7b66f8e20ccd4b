#include "codec/gpu/launcher.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/bytes.h"

namespace thinwire::gpu {
namespace {

// A step also has up to four operands that are not inputs.
constexpr std::size_t kMaxInputs = Steps::kMaxOperands - 4;
// A thread block takes several tiles, to spread the cost of its start and of the checksum, but only
// while there are enough thread blocks to fill the card this many times.
constexpr std::size_t kFewestWaves = 4;
constexpr int kMostTilesPerBlock = 8;

std::optional<Scheme> scheme_of(const Format& format) {
  Scheme scheme;
  if (!format.describe(scheme) || format.block_length() > kTile) return std::nullopt;
  scheme.log_block = std::countr_zero(format.block_length());
  scheme.tile_bytes = format.encoded_size(kTile);
  return scheme;
}

// Such a step must keep every bit, even those of a signalling NaN.
bool only_moves_words(const Step& step) {
  if (step.inputs.size() != 1 || step.divisor != 1 || step.check_finite) return false;
  if (step.inputs[0].weight != 1) return false;
  const DType dtype = step.inputs[0].dtype;
  const auto same = [dtype](const std::optional<Operand>& operand) {
    return !operand || (operand->lossy == nullptr && operand->dtype == dtype);
  };
  return item_size(dtype) == 2 && (item_size(step.precision) != 2 || step.precision == dtype) &&
         same(step.inputs[0]) && same(step.encoded) && same(step.decoded);
}

// An array must be aligned for 16-byte accesses, and an integer format have its default options.
bool is_regular(const Steps::Operand& operand) {
  const Scheme& scheme = operand.scheme;
  if (scheme.family < Family::kInt)
    return reinterpret_cast<std::uintptr_t>(operand.bytes) % 16 == 0;
  if (scheme.family == Family::kInt)
    return scheme.variant == 0 && scheme.log_block == default_int_scheme(scheme.bits).log_block;
  return scheme.family == Family::kEden;
}

// The least of the kernels that knows the families of all these operands.
Kernel kernel_for(std::span<const Steps::Operand> operands, const Steps& steps) {
  const auto bit = [](Family family) { return 1U << static_cast<int>(family); };
  unsigned special = 0;
  for (const Steps::Operand& operand : operands)
    special |= operand.scheme.family > Family::kInt ? bit(operand.scheme.family) : 0;
  if (special == 0) return StepsOf<Family::kInt>{steps};
  if (special == bit(Family::kEden)) return StepsOf<Family::kEden>{steps};
  if (special == bit(Family::kLevel)) return StepsOf<Family::kLevel>{steps};
  if (special == bit(Family::kTopK)) return StepsOf<Family::kTopK>{steps};
  return StepsOf<Family::kEden, Family::kTopK>{steps};
}

// The `RegularSteps` that can take all these operands, if there is one.
std::optional<Kernel> regular_kernel_for(std::span<const Steps::Operand> operands,
                                         const Steps& steps) {
  int eden_bits = 0;
  for (const Steps::Operand& operand : operands) {
    if (!is_regular(operand)) return std::nullopt;
    if (operand.scheme.family != Family::kEden) continue;
    if (eden_bits != 0 && eden_bits != operand.scheme.bits) return std::nullopt;
    eden_bits = operand.scheme.bits;
  }
  if (eden_bits == 0) return RegularSteps<0>{{steps}};
  if (eden_bits == 1) return RegularSteps<1>{{steps}};
  if (eden_bits == 2) return RegularSteps<2>{{steps}};
  if (eden_bits == 3) return RegularSteps<3>{{steps}};
  return RegularSteps<4>{{steps}};
}

// Gives each job's tiles to thread blocks, and returns how many those are.
std::uint32_t assign_blocks(Steps& steps) {
  std::uint32_t blocks = 0;
  for (Steps::Job& job : steps.jobs)
    job.end_block = blocks += ceil_div(job.end_tile - job.first_tile, steps.tiles_per_block);
  return blocks;
}

}  // namespace

bool has_kernels(DType dtype, const Codec& codec) {
  if (!is_floating(dtype) || dtype == DType::kFloat64 || codec.packed()) return false;
  return codec.exact() || scheme_of(*codec.format()).has_value();
}

void Launcher::add(const Step& step, std::uint32_t* trouble, std::uint64_t* checksum) {
  if (step.count == 0) return;
  if (step.inputs.size() <= kMaxInputs) return add_job(step, trouble, checksum);
  // Sums run from left to right, so the first inputs can be added up beforehand.
  const Memory& sum = partial_sums_.emplace_back(allocate(step.count * sizeof(float), place_));
  std::vector inputs{Operand::encoded({}, DType::kFloat32, step.count, sum.get(), {0, step.first})};
  add_job({step.first, step.count, step.inputs.first(kMaxInputs), 1, Combine::kSum, {}, inputs[0]},
          nullptr, nullptr);
  batches_.emplace_back();
  inputs.insert(inputs.end(), step.inputs.begin() + kMaxInputs, step.inputs.end());
  Step rest = step;
  rest.inputs = inputs;
  add(rest, trouble, checksum);
}

void Launcher::add_carry_over(const Feedback& feedback, std::size_t first, std::size_t count) {
  if (!feedback.after) return;
  add({.first = first,
       .count = count,
       .encoded = feedback.after,
       .feedback = {.before = feedback.before, .gain = feedback.gain}},
      nullptr);
}

void Launcher::add_job(const Step& step, std::uint32_t* trouble, std::uint64_t* checksum) {
  if (batches_.empty() || batches_.back().jobs == Steps::kMaxJobs ||
      batches_.back().operands + step.inputs.size() > kMaxInputs) {
    batches_.emplace_back();
  }
  Batch& batch = batches_.back();
  const bool words = only_moves_words(step);
  const auto place = [&](const std::optional<Operand>& operand) -> std::int8_t {
    if (!operand) return -1;
    Scheme scheme = *scheme_of(operand->format());
    scheme.seed_in_front = operand->seed_in_front;
    if (words) scheme.family = Family::kWords;
    batch.steps.operands[batch.operands] = {operand->address(step.first), operand->noise.seed,
                                            scheme, static_cast<float>(operand->weight)};
    return static_cast<std::int8_t>(batch.operands++);
  };
  const auto first_input = static_cast<std::int8_t>(batch.operands);
  for (const Operand& input : step.inputs) place(input);
  batch.tiles += ceil_div(step.count, kTile);
  batch.steps.jobs[batch.jobs++] = {
      .first = step.first,
      .count = step.count,
      .trouble = step.check_finite || step.feedback.after ? trouble : nullptr,
      .checksum = checksum,
      .encoded_size = checksum != nullptr ? step.encoded->format().encoded_size(step.count) : 0,
      .end_tile = static_cast<std::uint32_t>(ceil_div(step.count, kTile)),
      .divisor = step.divisor,
      .gain = step.feedback.gain,
      .beta = step.feedback.beta,
      .first_input = first_input,
      .inputs = static_cast<std::int8_t>(step.inputs.size()),
      .encoded = place(step.encoded),
      .decoded = place(step.decoded),
      .before = place(step.feedback.before),
      .after = place(step.feedback.after),
      .precision = words ? DType::kFloat32 : step.precision,
  };
}

void Launcher::launch(Batch& batch) const {
  Steps& steps = batch.steps;
  const std::span jobs(steps.jobs, batch.jobs);
  const std::span operands(steps.operands, batch.operands);
  const std::size_t wave = runtime().resident_blocks(place_.device);
  // For small jobs, a second launch for their ragged ends would cost more than it saves.
  if (batch.tiles >= wave * jobs.size()) {
    Steps whole = steps;
    for (Steps::Job& job : whole.jobs) job.end_tile = job.count / kTile;
    whole.tiles_per_block =
        std::clamp<std::size_t>(batch.tiles / (kFewestWaves * wave), 1, kMostTilesPerBlock);
    const std::uint32_t blocks = assign_blocks(whole);
    if (const std::optional<Kernel> kernel = regular_kernel_for(operands, whole)) {
      runtime().launch(*kernel, blocks, place_);
      for (Steps::Job& job : jobs) job.first_tile = job.count / kTile;
    }
  }
  if (const std::uint32_t blocks = assign_blocks(steps); blocks > 0)
    runtime().launch(kernel_for(operands, steps), blocks, place_);
}

void Launcher::launch() {
  for (Batch& batch : batches_) launch(batch);
  batches_.clear();
  partial_sums_.clear();
}

void add_checksum(std::span<const std::byte> bytes, std::uint64_t* sum, Place place) {
  runtime().launch(Checksum{bytes.data(), bytes.size(), sum},
                   ceil_div(bytes.size(), Checksum::kBytes), place);
}

}  // namespace thinwire::gpu
