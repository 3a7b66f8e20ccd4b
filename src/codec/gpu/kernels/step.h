#pragma once

// `Step`, a tile for each thread block. The values stay in registers from the first input to the
// last output.

#include "codec/gpu/kernels/eden.h"
#include "codec/gpu/kernels/int.h"
#include "codec/gpu/kernels/signs.h"
#include "codec/gpu/kernels/topk.h"
#include "codec/tile_math.h"

namespace thinwire::gpu {

/// A tensor or a residual.
THINWIRE_DEVICE void read(const Tile& tile, const Steps::Operand& from, Values& x) {
  from.scheme.family == Family::kInt ? decode_int<8>(tile, from, x) : decode_plain(tile, from, x);
}

THINWIRE_DEVICE void write(const Tile& tile, const Values& x, const Steps::Operand& to) {
  to.scheme.family == Family::kInt ? encode_int<8>(tile, x, to) : encode_plain(tile, x, to);
}

template <class Known>
THINWIRE_DEVICE void decode(const Tile& tile, const Steps::Operand& from, float absent, Values& x) {
  const Family family = from.scheme.family;
  const int bits = from.scheme.bits;
  if (Known::knows(Family::kEden) && family == Family::kEden) {
    if (bits == 1) return decode_eden<1>(tile, from, x);
    if (bits == 2) return decode_eden<2>(tile, from, x);
    return bits == 3 ? decode_eden<3>(tile, from, x) : decode_eden<4>(tile, from, x);
  }
  if (Known::knows(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? decode_level<1>(tile, from, x) : decode_level<2>(tile, from, x);
  }
  if (Known::knows(Family::kTopK) && family == Family::kTopK)
    return decode_topk(tile, from, absent, x);
  bits == 4 ? decode_int<4>(tile, from, x) : read(tile, from, x);
}

template <class Known>
THINWIRE_DEVICE void encode(const Tile& tile, const Values& x, const Steps::Operand& to) {
  const Family family = to.scheme.family;
  const int bits = to.scheme.bits;
  if (Known::knows(Family::kEden) && family == Family::kEden) {
    if (bits == 1) return encode_eden<1>(tile, x, to);
    if (bits == 2) return encode_eden<2>(tile, x, to);
    return bits == 3 ? encode_eden<3>(tile, x, to) : encode_eden<4>(tile, x, to);
  }
  if (Known::knows(Family::kLevel) && family == Family::kLevel) {
    return bits == 1 ? encode_level<1>(tile, x, to) : encode_level<2>(tile, x, to);
  }
  if (Known::knows(Family::kTopK) && family == Family::kTopK) return encode_topk(tile, x, to);
  bits == 4 ? encode_int<4>(tile, x, to) : write(tile, x, to);
}

/// Adds what a payload's bytes from `first`, a multiple of 4, to `end` add to its checksum.
template <int kThreads>
THINWIRE_DEVICE void add_checksum(const std::byte* payload, std::uint64_t first, std::uint64_t end,
                                  std::uint64_t* total, std::uint64_t* spare) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = first + 4 * thread_index(); i < end; i += 4 * kThreads) {
    std::uint64_t word = i + 4 <= end ? *reinterpret_cast<const std::uint32_t*>(payload + i) : 0;
    for (std::uint64_t j = i; i + 4 > end && j < end; ++j)
      word |= static_cast<std::uint64_t>(payload[j]) << 8 * (j - i);
    sum += word * tile_math::checksum_weight(i);
  }
  sum = fold<kWarp>(sum);
  if (lane_index() == 0) spare[warp_index()] = sum;
  sync_block();
  if (thread_index() != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += spare[warp];
  atomic_add(total, sum);
}

struct StepMemory : TileMemory {
  std::uint64_t checksums[kTile / kOwn / kWarp];
};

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

template <Family kFirst, Family kLast>
THINWIRE_DEVICE void run(const StepsOf<kFirst, kLast>& steps, StepMemory& memory) {
  using Known = StepsOf<kFirst, kLast>;
  int number = 0;
  while (block_index() >= steps.jobs[number].end_tile) ++number;
  const Steps::Job& job = steps.jobs[number];
  const std::uint32_t tile_number =
      block_index() - (number == 0 ? 0 : steps.jobs[number - 1].end_tile);
  const std::uint64_t done = std::uint64_t{tile_number} * kTile;
  const Tile tile{tile_number, job.first + done,
                  static_cast<int>(std::min<std::uint64_t>(+kTile, job.count - done)), memory};

  Values result;
  Values old;
  sum_inputs(steps, job, tile, result);
  if (job.before >= 0) {
    read(tile, steps.operands[job.before], old);
    each([&](int i) { result[i] = with_own_nan(result[i] + old[i] * job.gain); });
  }

  Values seen;
  each([&](int i) { seen[i] = result[i]; });
  if (job.encoded >= 0) {
    const Steps::Operand& encoded = steps.operands[job.encoded];
    encode<Known>(tile, result, encoded);
    const bool watched = job.decoded >= 0 || job.after >= 0 || job.trouble != nullptr;
    if (watched || job.checksum != nullptr)
      sync_block();  // The bytes are read back, from the cache.
    if (job.checksum != nullptr) {
      const std::uint64_t first = tile.bytes(encoded) - encoded.bytes;
      const std::uint64_t end = std::min(first + encoded.scheme.tile_bytes, job.encoded_size);
      add_checksum<Known::kThreads>(encoded.bytes, first, end, job.checksum, memory.checksums);
    }
    if (!watched) return;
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
  if (job.trouble == nullptr) return;
  bool finite = true;
  each([&](int i) { finite &= i >= tile.own() || is_finite(seen[i]); });
  if (!finite) *job.trouble = 1;
}

}  // namespace thinwire::gpu
