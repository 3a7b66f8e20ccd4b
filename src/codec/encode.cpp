#include "thinwire/codec/encode.h"

#include <atomic>
#include <random>
#include <stdexcept>

#include "codec/envelope.h"
#include "codec/low_rank/power_step.h"
#include "codec/step.h"
#include "codec/stream_call.h"
#include "codec/tile_math.h"
#include "core/random.h"

namespace thinwire {
namespace {

Codec codec_for(const TensorView& x, const Policy& policy, const std::string& key = "") {
  return policy.use({x.dtype(), x.shape(), key}).for_dtype(x.dtype());
}

std::size_t size_as(DType dtype, const Shape& shape, const Codec& codec) {
  return Envelope{{dtype, shape, codec}}.header().size() +
         payload_bound(codec, dtype, count_of(shape));
}

// Has `fill(payload)`, which returns the payload's checksum, write behind a header. Returns the
// part of `out` that is used.
template <class Fill>
std::span<std::byte> enclose(const TensorView& x, const Codec& codec, std::span<std::byte> out,
                             std::uint64_t seed, Fill fill) {
  Envelope envelope{{x.dtype(), x.shape(), codec, codec.randomized() ? seed : 0}};
  const std::size_t header_size = envelope.header().size();
  const std::size_t bound = payload_bound(codec, x.dtype(), x.count());
  const auto payload = room_for(x, codec, header_size + bound, out).subspan(header_size);
  envelope.payload_checksum = fill(payload);
  envelope.payload_size = *measure_payload(codec, x.dtype(), x.count(), payload);
  std::memcpy(out.data(), envelope.header().data(), header_size);
  return out.first(header_size + envelope.payload_size);
}

// Also returns whether the new residual, if any, is finite.
std::pair<std::span<std::byte>, bool> write_blocks(const TensorView& x, const Codec& codec,
                                                   std::span<std::byte> out, std::uint64_t seed,
                                                   const Feedback& feedback) {
  bool finite = true;
  const auto used = enclose(x, codec, out, seed, [&](std::span<std::byte> payload) {
    std::atomic<std::uint64_t> checksum = 0;
    const Operand input = Operand::dense(x);
    finite = run({
        .count = x.count(),
        .inputs = {&input, 1},
        .encoded = Operand::encoded(codec, x.dtype(), x.count(), payload.data(), {seed}),
        .precision = x.dtype(),
        .feedback = feedback,
        .checksum = &checksum,
    });
    return checksum.load();
  });
  return {used, finite};
}

std::span<std::byte> write_factors(const TensorView& x, const Codec& codec,
                                   std::span<std::byte> out, StreamCall& call) {
  return enclose(x, codec, out, 0, [&](std::span<std::byte> payload) {
    low_rank::PowerStep step(x, 0, x.count(), codec, call);
    for (const low_rank::Pass& pass : step.encode(payload.data())) pass.run();
    return tile_math::checksum(payload, 0);
  });
}

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return (std::uint64_t{entropy()} << 32) | entropy();
}

}  // namespace

std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec) {
  const Codec applied = codec.choose({dtype, shape}).for_whole(dtype, shape);
  const bool warms_up = applied.low_rank() != nullptr && applied.low_rank()->warmup > 0;
  return std::max(size_as(dtype, shape, applied), warms_up ? size_as(dtype, shape, {}) : 0);
}

std::span<std::byte> encode(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed) {
  const Codec applied = codec_for(x, codec).for_whole(x.dtype(), x.shape());
  if (applied.low_rank() != nullptr) {
    Streams streams(seed ? *seed : fresh_seed());
    return encode_next(x, applied, out, streams);
  }
  // Feedback that a format implies is let through, as the first call of a stream.
  if (applied.name() != applied.format_name()) {
    throw std::invalid_argument(
        cat("'", applied.name(), "' keeps a residual between calls: use an Encoder"));
  }
  if (!seed && applied.randomized()) seed = fresh_seed();
  // Mixed, so that no two seeds that people would pick give shifted copies of one sequence.
  return write_blocks(x, applied, out, random_word(seed.value_or(0), 0), {}).first;
}

std::vector<std::byte> encode(const TensorView& x, const Policy& codec,
                              std::optional<std::uint64_t> seed) {
  const Codec chosen = codec_for(x, codec);
  std::vector<std::byte> out(encoded_size(x.dtype(), x.shape(), chosen));
  out.resize(encode(x, chosen, out, seed).size());
  return out;
}

std::span<std::byte> encode_next(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                                 Streams& streams, const std::string& key, float loss_scale) {
  Codec applied = codec_for(x, codec, key).with_columns(x.shape().empty() ? 1 : x.shape().back());
  if (applied.low_rank() != nullptr)
    applied = StreamCall::next_codec(streams, key, applied, x.count());
  applied = applied.for_whole(x.dtype(), x.shape()).scaled(loss_scale);
  StreamCall call(streams, key, StreamCall::Options::of(applied, x.count(), loss_scale));
  call.open();
  const auto [used, finite] = applied.low_rank() != nullptr
                                  ? std::pair(write_factors(x, applied, out, call), true)
                                  : write_blocks(x, applied, out, call.seed(0), call.feedback());
  call.commit(finite);
  return used;
}

EncodedInfo inspect(std::span<const std::byte> data) { return Envelope::open(data).info; }

void decode(std::span<const std::byte> data, const TensorView& out) {
  const Envelope envelope = Envelope::open(data);
  const auto& [dtype, shape, codec, seed] = envelope.info;
  check_decoded(out, dtype, shape, data);
  envelope.verify(data);
  const auto payload = data.last(envelope.payload_size);
  if (codec.low_rank() != nullptr) {
    const auto factors = std::make_shared<const low_rank::Factors>(
        low_rank::Factors::read(codec, out.count(), payload.data()));
    return expansion(&factors, codec, {out, dtype, 0, out.count()}).run();
  }
  const Operand input = Operand::encoded(codec, dtype, out.count(), payload.data(), {seed});
  run({.count = out.count(),
       .inputs = {&input, 1},
       .decoded = Operand::dense(out),
       .precision = dtype});
}

Encoder::Encoder(Policy codec, std::uint64_t seed) : codec_(std::move(codec)), streams_(seed) {}

std::span<std::byte> Encoder::encode(const TensorView& x, std::span<std::byte> out,
                                     float loss_scale) {
  return encode_next(x, codec_, out, streams_, "", loss_scale);
}

std::vector<std::byte> Encoder::encode(const TensorView& x, float loss_scale) {
  const Codec chosen = codec_for(x, codec_);
  std::vector<std::byte> out(encoded_size(x.dtype(), x.shape(), chosen.scaled(loss_scale)));
  out.resize(encode_next(x, chosen, out, streams_, "", loss_scale).size());
  return out;
}

}  // namespace thinwire
