#pragma once

// The step kernel, which runs `Step`s with one tile per thread block. The values stay in registers
// from the first input to the last output.

#include "codec/gpu/kernels/eden.h"
#include "codec/gpu/kernels/int.h"
#include "codec/gpu/kernels/signs.h"
#include "codec/gpu/kernels/topk.h"
#include "codec/tile_math.h"

namespace thinwire::gpu {

/// Loads a tensor or a residual, whose format is fp32, 16-bit or int8.
THINWIRE_DEVICE void load_values(const Tile& tile, const StepBatch::Operand& from, Values& x) {
  from.scheme.family == Family::kInt ? decode_int<8>(tile, from, x) : decode_plain(tile, from, x);
}

THINWIRE_DEVICE void store_values(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  to.scheme.family == Family::kInt ? encode_int<8>(tile, x, to) : encode_plain(tile, x, to);
}

/// Decodes an operand of any format. `fill` is the value of the positions that "topk" did not keep.
template <class Arguments>
THINWIRE_DEVICE void decode(const Tile& tile, const StepBatch::Operand& from, float fill,
                            Values& x) {
  const Family family = from.scheme.family;
  const int bits = from.scheme.bits;
  if (Arguments::supports(Family::kEden) && family == Family::kEden) {
    if (bits == 1) return decode_eden<1>(tile, from, x);
    if (bits == 2) return decode_eden<2>(tile, from, x);
    return bits == 3 ? decode_eden<3>(tile, from, x) : decode_eden<4>(tile, from, x);
  }
  if (Arguments::supports(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? decode_level<1>(tile, from, x) : decode_level<2>(tile, from, x);
  }
  if (Arguments::supports(Family::kTopK) && family == Family::kTopK)
    return decode_topk(tile, from, fill, x);
  bits == 4 ? decode_int<4>(tile, from, x) : load_values(tile, from, x);
}

template <class Arguments>
THINWIRE_DEVICE void encode(const Tile& tile, const Values& x, const StepBatch::Operand& to) {
  const Family family = to.scheme.family;
  const int bits = to.scheme.bits;
  if (Arguments::supports(Family::kEden) && family == Family::kEden) {
    if (bits == 1) return encode_eden<1>(tile, x, to);
    if (bits == 2) return encode_eden<2>(tile, x, to);
    return bits == 3 ? encode_eden<3>(tile, x, to) : encode_eden<4>(tile, x, to);
  }
  if (Arguments::supports(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? encode_level<1>(tile, x, to) : encode_level<2>(tile, x, to);
  }
  if (Arguments::supports(Family::kTopK) && family == Family::kTopK)
    return encode_topk(tile, x, to);
  bits == 4 ? encode_int<4>(tile, x, to) : store_values(tile, x, to);
}

/// Adds the checksum of a payload's bytes from `first` to `end` to `total`. `first` is a multiple
/// of 4.
template <int kThreads>
THINWIRE_DEVICE void add_checksum(const std::byte* payload, std::uint64_t first, std::uint64_t end,
                                  std::uint64_t* total, std::uint64_t* scratch) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = first + 4 * thread_index(); i < end; i += 4 * kThreads) {
    std::uint64_t word = i + 4 <= end ? *reinterpret_cast<const std::uint32_t*>(payload + i) : 0;
    for (std::uint64_t j = i; i + 4 > end && j < end; ++j)
      word |= static_cast<std::uint64_t>(payload[j]) << 8 * (j - i);
    sum += word * tile_math::checksum_weight(i);
  }
  sum = warp_sum<kWarpSize>(sum);
  if (lane_index() == 0) scratch[warp_index()] = sum;
  sync_block();
  if (thread_index() != 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sum += scratch[warp];
  atomic_add(total, sum);
}

struct StepSharedMemory : TileSharedMemory {
  std::uint64_t checksums[kTileSize / kPerThread / kWarpSize];
};

/// Computes the weighted sum of a job's inputs, divided by its divisor.
template <class Arguments>
THINWIRE_DEVICE void sum_inputs(const Arguments& steps, const StepBatch::Job& job, const Tile& tile,
                                Values& sum) {
  // A job that only carries a residual over has no inputs. Adding -0 keeps the residual's bits.
  for_each_value([&](int i) { sum[i] = job.old_residual < 0 ? 0.0F : -0.0F; });
  for (int n = 0; n < job.input_count; ++n) {
    Values x;
    const StepBatch::Operand& input = steps.operands[job.first_input + n];
    decode<Arguments>(tile, input, n == 0 ? 0.0F : -0.0F, x);
    if (input.weight != 1)
      for_each_value([&](int i) { x[i] = canonical_nan(x[i] * input.weight); });
    for_each_value([&](int i) { sum[i] = n == 0 ? x[i] : sum[i] + x[i]; });
  }
  if (job.input_count > 1 || job.divisor != 1) {
    for_each_value(
        [&](int i) { sum[i] = canonical_nan(sum[i] / static_cast<float>(job.divisor)); });
  }
}

template <Family kFirst, Family kLast>
THINWIRE_DEVICE void run(const StepKernel<kFirst, kLast>& steps, StepSharedMemory& shared) {
  using Arguments = StepKernel<kFirst, kLast>;
  int job_index = 0;
  while (block_index() >= steps.jobs[job_index].end_tile) ++job_index;
  const StepBatch::Job& job = steps.jobs[job_index];
  const std::uint32_t tile_number =
      block_index() - (job_index == 0 ? 0 : steps.jobs[job_index - 1].end_tile);
  const std::uint64_t offset = std::uint64_t{tile_number} * kTileSize;
  const Tile tile{tile_number, job.first + offset,
                  static_cast<int>(std::min<std::uint64_t>(+kTileSize, job.count - offset)),
                  shared};

  Values result;
  Values residual;
  sum_inputs(steps, job, tile, result);
  if (job.old_residual >= 0) {
    load_values(tile, steps.operands[job.old_residual], residual);
    for_each_value([&](int i) { result[i] = canonical_nan(result[i] + residual[i] * job.gain); });
  }

  // The result as a receiver decodes it. With error feedback, this array later holds the new
  // residual.
  Values output;
  for_each_value([&](int i) { output[i] = result[i]; });
  if (job.encoded >= 0) {
    const StepBatch::Operand& encoded = steps.operands[job.encoded];
    encode<Arguments>(tile, result, encoded);
    const bool needs_decode =
        job.decoded >= 0 || job.new_residual >= 0 || job.non_finite != nullptr;
    if (needs_decode || job.checksum != nullptr)
      sync_block();  // The encoded bytes are read back below, from the cache.
    if (job.checksum != nullptr) {
      const std::uint64_t first = tile.bytes(encoded) - encoded.bytes;
      const std::uint64_t end = std::min(first + encoded.scheme.tile_bytes, job.encoded_size);
      add_checksum<Arguments::kThreads>(encoded.bytes, first, end, job.checksum, shared.checksums);
    }
    if (!needs_decode) return;
    decode<Arguments>(tile, encoded, 0, output);
  }
  if (job.precision != DType::kFloat32)
    for_each_value([&](int i) { output[i] = round_to(job.precision, output[i]); });
  if (job.decoded >= 0) encode_plain(tile, output, steps.operands[job.decoded]);

  if (job.new_residual >= 0) {
    for_each_value([&](int i) {
      output[i] = result[i] - output[i];
      if (job.beta != 0) output[i] *= 1 - job.beta;
      if (job.beta != 0 && job.old_residual >= 0) output[i] += residual[i] * (job.beta * job.gain);
    });
    store_values(tile, output, steps.operands[job.new_residual]);
  }
  if (job.non_finite == nullptr) return;
  bool finite = true;
  for_each_value([&](int i) { finite &= i >= tile.remaining() || is_finite(output[i]); });
  if (!finite) *job.non_finite = 1;
}

}  // namespace thinwire::gpu
