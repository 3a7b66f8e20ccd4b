#include "codec/gpu/launcher.h"

#include <algorithm>
#include <bit>

#include "core/bytes.h"

namespace thinwire::gpu {
namespace {

// A step also has up to four operands that are not inputs.
constexpr std::size_t kMaxInputs = StepBatch::kMaxOperands - 4;

std::optional<Scheme> scheme_of(const Format& format) {
  Scheme scheme;
  if (!format.describe(scheme) || format.block_length() > kTileSize) return std::nullopt;
  scheme.log_block = std::countr_zero(format.block_length());
  scheme.tile_bytes = format.encoded_size(kTileSize);
  return scheme;
}

// Whether the step only copies 16-bit values. It must then keep every bit, even of a signalling
// NaN.
bool is_raw_16_bit_copy(const Step& step) {
  return step.passes_through() && step.keeps_dtype() && item_size(step.inputs[0].dtype) == 2;
}

// Returns the smallest step kernel that supports all these families.
Kernel kernel_for(unsigned families, const StepBatch& steps) {
  const auto bit = [](Family family) { return 1U << static_cast<int>(family); };
  const unsigned optional_families = families & ~(bit(Family::kEden) - 1);
  if (optional_families == 0) return StepKernel<Family::kInt>{steps};
  if (optional_families == bit(Family::kEden)) return StepKernel<Family::kEden>{steps};
  if (optional_families == bit(Family::kLevel)) return StepKernel<Family::kLevel>{steps};
  if (optional_families == bit(Family::kTopK)) return StepKernel<Family::kTopK>{steps};
  return StepKernel<Family::kEden, Family::kTopK>{steps};
}

}  // namespace

bool has_kernels(DType dtype, const Codec& codec) {
  if (!is_floating(dtype) || dtype == DType::kFloat64 || codec.packed()) return false;
  return codec.exact() || scheme_of(*codec.format()).has_value();
}

void Launcher::add(const Step& step, std::uint32_t* non_finite, std::uint64_t* checksum) {
  if (step.count == 0) return;
  if (step.inputs.size() <= kMaxInputs) return add_job(step, non_finite, checksum);
  // Sums run from left to right, so the first inputs can be added up beforehand.
  const Memory& sum = partial_sums_.emplace_back(allocate(step.count * sizeof(float), place_));
  std::vector inputs{Operand::encoded({}, DType::kFloat32, step.count, sum.get(), {0, step.first})};
  add_job({step.first, step.count, step.inputs.first(kMaxInputs), 1, Combine::kSum, {}, inputs[0]},
          nullptr, nullptr);
  batches_.emplace_back();
  inputs.insert(inputs.end(), step.inputs.begin() + kMaxInputs, step.inputs.end());
  Step rest = step;
  rest.inputs = inputs;
  add(rest, non_finite, checksum);
}

void Launcher::add_carry_over(const Feedback& feedback, std::size_t first, std::size_t count) {
  if (!feedback.after) return;
  add({.first = first,
       .count = count,
       .encoded = feedback.after,
       .feedback = {.before = feedback.before, .gain = feedback.gain}},
      nullptr);
}

void Launcher::add_job(const Step& step, std::uint32_t* non_finite, std::uint64_t* checksum) {
  if (batches_.empty() || batches_.back().jobs == StepBatch::kMaxJobs ||
      batches_.back().operands + step.inputs.size() > kMaxInputs) {
    batches_.emplace_back();
  }
  Batch& batch = batches_.back();
  const bool raw = is_raw_16_bit_copy(step);
  const auto add_operand = [&](const std::optional<Operand>& operand) -> std::int8_t {
    if (!operand) return -1;
    Scheme scheme = *scheme_of(operand->format());
    scheme.seed_prefixed = operand->seed_prefixed;
    if (raw) scheme.family = Family::kRaw16;
    batch.families |= 1U << static_cast<int>(scheme.family);
    batch.steps.operands[batch.operands] = {operand->address(step.first), operand->noise.seed,
                                            scheme, static_cast<float>(operand->weight)};
    return static_cast<std::int8_t>(batch.operands++);
  };
  const auto first_input = static_cast<std::int8_t>(batch.operands);
  for (const Operand& input : step.inputs) add_operand(input);
  const std::uint32_t tiles_before =
      batch.jobs == 0 ? 0 : batch.steps.jobs[batch.jobs - 1].end_tile;
  batch.steps.jobs[batch.jobs++] = {
      .first = step.first,
      .count = step.count,
      .non_finite = step.check_finite || step.feedback.after ? non_finite : nullptr,
      .checksum = checksum,
      .encoded_size = checksum != nullptr ? step.encoded->format().encoded_size(step.count) : 0,
      .end_tile = static_cast<std::uint32_t>(tiles_before + ceil_div(step.count, kTileSize)),
      .divisor = step.divisor,
      .gain = step.feedback.gain,
      .beta = step.feedback.beta,
      .first_input = first_input,
      .input_count = static_cast<std::int8_t>(step.inputs.size()),
      .encoded = add_operand(step.encoded),
      .decoded = add_operand(step.decoded),
      .old_residual = add_operand(step.feedback.before),
      .new_residual = add_operand(step.feedback.after),
      .precision = raw ? DType::kFloat32 : step.precision,
  };
}

void Launcher::launch() {
  for (const Batch& batch : batches_) {
    runtime().launch(kernel_for(batch.families, batch.steps),
                     batch.steps.jobs[batch.jobs - 1].end_tile, place_);
  }
  batches_.clear();
  partial_sums_.clear();
}

void add_checksum(std::span<const std::byte> bytes, std::uint64_t* sum, Place place) {
  runtime().launch(Checksum{bytes.data(), bytes.size(), sum},
                   ceil_div(bytes.size(), Checksum::kBytes), place);
}

}  // namespace thinwire::gpu
