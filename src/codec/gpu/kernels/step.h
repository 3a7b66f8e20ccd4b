#pragma once

// `Step`, tile by tile. The values stay in registers from the first input to the
// last output.

#include "codec/gpu/kernels/checksum.h"
#include "codec/gpu/kernels/eden.h"
#include "codec/gpu/kernels/int.h"
#include "codec/gpu/kernels/signs.h"
#include "codec/gpu/kernels/topk.h"

namespace thinwire::gpu {

/// A tensor or a residual.
THINWIRE_DEVICE void read(const Tile& tile, const Steps::Operand& from, Values& x) {
  from.scheme.family == Family::kInt ? decode_int<8>(tile, from, x) : decode_plain(tile, from, x);
}

THINWIRE_DEVICE std::uint64_t write(const Tile& tile, const Values& x, const Steps::Operand& to) {
  return to.scheme.family == Family::kInt ? encode_int<8>(tile, x, to) : encode_plain(tile, x, to);
}

template <class Known>
THINWIRE_DEVICE void decode(const Tile& tile, const Steps::Operand& from, float absent, Values& x) {
  const Family family = from.scheme.family;
  const int bits = from.scheme.bits;
  if (Known::knows(Family::kEden) && family == Family::kEden) {
    const int width = Known::eden_bits(from.scheme);
    if (width == 1) return decode_eden<1>(tile, from, x);
    if (width == 2) return decode_eden<2>(tile, from, x);
    return width == 3 ? decode_eden<3>(tile, from, x) : decode_eden<4>(tile, from, x);
  }
  if (Known::knows(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? decode_level<1>(tile, from, x) : decode_level<2>(tile, from, x);
  }
  if (Known::knows(Family::kTopK) && family == Family::kTopK)
    return decode_topk(tile, from, absent, x);
  bits == 4 ? decode_int<4>(tile, from, x) : read(tile, from, x);
}

/// Returns this thread's share of the checksum.
template <class Known>
THINWIRE_DEVICE std::uint64_t encode(const Tile& tile, const Values& x, const Steps::Job& job,
                                     const Steps::Operand& to) {
  const Family family = to.scheme.family;
  const int bits = to.scheme.bits;
  if (Known::knows(Family::kEden) && family == Family::kEden) {
    const int width = Known::eden_bits(to.scheme);
    if (width == 1) return encode_eden<1>(tile, x, to);
    if (width == 2) return encode_eden<2>(tile, x, to);
    return width == 3 ? encode_eden<3>(tile, x, to) : encode_eden<4>(tile, x, to);
  }
  if (Known::knows(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? encode_level<1>(tile, x, to) : encode_level<2>(tile, x, to);
  }
  if (Known::knows(Family::kTopK) && family == Family::kTopK) {
    encode_topk(tile, x, to);
    const std::uint64_t first = tile.bytes(to) - to.bytes;
    const std::uint64_t end = std::min(first + to.scheme.tile_bytes, job.encoded_size);
    return read_checksum<Known::kThreads>(to.bytes, first, end);
  }
  return bits == 4 ? encode_int<4>(tile, x, to) : write(tile, x, to);
}

struct StepMemory : TileMemory, ChecksumMemory<kTile / kOwn> {};

template <class Known>
THINWIRE_DEVICE void sum_inputs(const Known& steps, const Steps::Job& job, const Tile& tile,
                                Values& sum) {
  // Where a residual is only carried over, there are none.
  each([&](int i) { sum[i] = job.before < 0 ? 0.0F : -0.0F; });
  for (int number = 0; number < job.inputs; ++number) {
    Values x;
    const Steps::Operand& input = steps.operands[job.first_input + number];
    decode<Known>(tile, input, number == 0 ? 0.0F : -0.0F, x);
    if (input.weight != 1) each([&](int i) { x[i] = with_own_nan(x[i] * input.weight); });
    each([&](int i) { sum[i] = number == 0 ? x[i] : sum[i] + x[i]; });
  }
  if (job.inputs > 1 || job.divisor != 1) {
    each([&](int i) { sum[i] = with_own_nan(sum[i] / static_cast<float>(job.divisor)); });
  }
}

/// Returns this thread's share of the checksum of what the tile was encoded to.
template <class Known>
THINWIRE_DEVICE std::uint64_t run_tile(const Known& steps, const Steps::Job& job,
                                       const Tile& tile) {
  Values result;
  Values old;
  sum_inputs(steps, job, tile, result);
  if (job.before >= 0) {
    read(tile, steps.operands[job.before], old);
    each([&](int i) { result[i] = with_own_nan(result[i] + old[i] * job.gain); });
  }

  std::uint64_t checksum = 0;
  Values seen;
  each([&](int i) { seen[i] = result[i]; });
  if (job.encoded >= 0) {
    const Steps::Operand& encoded = steps.operands[job.encoded];
    checksum = encode<Known>(tile, result, job, encoded);
    if (job.decoded < 0 && job.after < 0 && job.trouble == nullptr) return checksum;
    sync_block();  // The bytes are read back, from the cache.
    decode<Known>(tile, encoded, 0, seen);
  }
  if (job.precision != DType::kFloat32)
    each([&](int i) { seen[i] = rounded(job.precision, seen[i]); });
  if (job.decoded >= 0) encode_plain(tile, seen, steps.operands[job.decoded]);

  if (job.after >= 0) {
    each([&](int i) {
      seen[i] = result[i] - seen[i];
      if (job.beta != 0) seen[i] *= 1 - job.beta;
      if (job.beta != 0 && job.before >= 0) seen[i] += old[i] * (job.beta * job.gain);
    });
    write(tile, seen, steps.operands[job.after]);
  }
  if (job.trouble == nullptr) return checksum;
  bool finite = true;
  each([&](int i) { finite &= i >= tile.own() || is_finite(seen[i]); });
  if (!finite) *job.trouble = 1;
  return checksum;
}

/// A thread has too few loads in flight to keep the memory busy, so the next tile is fetched while
/// this one is coded.
THINWIRE_DEVICE void prefetch_tile(const Steps& steps, const Steps::Job& job,
                                   std::uint64_t number) {
  const auto fetch = [&](const Steps::Operand& operand) {
    prefetch(operand.bytes + number * operand.scheme.tile_bytes, operand.scheme.tile_bytes);
  };
  for (int i = 0; i < job.inputs; ++i) fetch(steps.operands[job.first_input + i]);
  if (job.before >= 0) fetch(steps.operands[job.before]);
}

/// A thread block's job, and the first of its tiles.
struct Assignment {
  THINWIRE_DEVICE explicit Assignment(const Steps& steps) {
    while (block_index() >= steps.jobs[job].end_block) ++job;
    const std::uint32_t block = block_index() - (job == 0 ? 0 : steps.jobs[job - 1].end_block);
    tile = steps.jobs[job].first_tile + block * steps.tiles_per_block;
  }

  int job = 0;
  std::uint32_t tile;
};

template <Family kFirst, Family kLast>
THINWIRE_DEVICE void run(const StepsOf<kFirst, kLast>& steps, StepMemory& memory) {
  const Assignment own(steps);
  const Steps::Job& job = steps.jobs[own.job];
  const std::uint64_t checksum =
      run_tile(steps, job, Tile(job, own.tile, /*regular=*/false, memory));
  if (job.checksum != nullptr) add_to_checksum(checksum, job.checksum, memory);
}

template <int kEdenBits>
THINWIRE_DEVICE void run(const RegularSteps<kEdenBits>& steps, StepMemory& memory) {
  const Assignment own(steps);
  const Steps::Job& job = steps.jobs[own.job];
  const std::uint32_t end = std::min(own.tile + steps.tiles_per_block, job.end_tile);
  std::uint64_t checksum = 0;
  for (std::uint32_t tile = own.tile; tile < end; ++tile) {
    if (thread_index() == 0 && tile + 1 < end) prefetch_tile(steps, job, tile + 1);
    checksum += run_tile(steps, job, Tile(job, tile, /*regular=*/true, memory));
  }
  if (job.checksum != nullptr) add_to_checksum(checksum, job.checksum, memory);
}

}  // namespace thinwire::gpu
