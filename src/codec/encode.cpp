#include "thinwire/codec/encode.h"

#include <atomic>
#include <random>
#include <stdexcept>

#include "codec/envelope.h"
#include "codec/step.h"
#include "codec/stream_call.h"
#include "core/random.h"

namespace thinwire {
namespace {

Codec codec_for(const TensorView& x, const Policy& policy, const std::string& key = "") {
  return policy.use({x.dtype(), x.shape(), key}).for_whole(x.dtype(), x.shape());
}

// Returns the part of `out` that is used, and whether the new residual, if any, is finite.
std::pair<std::span<std::byte>, bool> write(const TensorView& x, const Codec& codec,
                                            std::span<std::byte> out, std::uint64_t seed,
                                            const Feedback& feedback) {
  Envelope envelope{{x.dtype(), x.shape(), codec, codec.randomized() ? seed : 0}};
  const std::size_t header_size = envelope.header().size();
  const std::size_t bound = payload_bound(codec, x.dtype(), x.count());
  const auto payload = room_for(x, codec, header_size + bound, out).subspan(header_size);

  std::atomic<std::uint64_t> checksum = 0;
  const Operand input = Operand::dense(x);
  const bool finite = run({
      .count = x.count(),
      .inputs = {&input, 1},
      .encoded = Operand::encoded(codec, x.dtype(), x.count(), payload.data(), {seed}),
      .precision = x.dtype(),
      .feedback = feedback,
      .checksum = &checksum,
  });
  envelope.payload_size = *measure_payload(codec, x.dtype(), x.count(), payload);
  envelope.payload_checksum = checksum;
  std::memcpy(out.data(), envelope.header().data(), header_size);
  return {out.first(header_size + envelope.payload_size), finite};
}

template <class Encode>
std::vector<std::byte> into_vector(const TensorView& x, const Policy& policy, Encode encode) {
  const Codec codec = codec_for(x, policy);
  std::vector<std::byte> out(encoded_size(x.dtype(), x.shape(), codec));
  out.resize(encode(codec, out).size());
  return out;
}

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return (std::uint64_t{entropy()} << 32) | entropy();
}

}  // namespace

std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec) {
  const std::size_t count = count_of(shape);
  const Codec applied = codec.choose({dtype, shape}).for_whole(dtype, shape);
  return Envelope{{dtype, shape, applied}}.header().size() + payload_bound(applied, dtype, count);
}

std::span<std::byte> encode(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                            std::optional<std::uint64_t> seed) {
  const Codec applied = codec_for(x, codec);
  // Feedback that a format implies is let through, as the first call of a stream.
  if (applied.name() != applied.format_name()) {
    throw std::invalid_argument(
        cat("'", applied.name(), "' keeps a residual between calls: use an Encoder"));
  }
  if (!seed && applied.randomized()) seed = fresh_seed();
  // Mixed, so that no two seeds that people would pick give shifted copies of one sequence.
  return write(x, applied, out, random_word(seed.value_or(0), 0), {}).first;
}

std::vector<std::byte> encode(const TensorView& x, const Policy& codec,
                              std::optional<std::uint64_t> seed) {
  return into_vector(x, codec, [&](const Codec& chosen, std::span<std::byte> out) {
    return encode(x, chosen, out, seed);
  });
}

std::span<std::byte> encode_next(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                                 Streams& streams, const std::string& key) {
  const Codec applied = codec_for(x, codec, key);
  StreamCall call(streams, key, {x.count(), applied.feedback()});
  call.open();
  const auto [used, finite] = write(x, applied, out, call.seed(0), call.feedback());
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
  const Operand input = Operand::encoded(codec, dtype, out.count(), payload.data(), {seed});
  run({.count = out.count(),
       .inputs = {&input, 1},
       .decoded = Operand::dense(out),
       .precision = dtype});
}

Encoder::Encoder(Policy codec, std::uint64_t seed) : codec_(std::move(codec)), streams_(seed) {}

std::span<std::byte> Encoder::encode(const TensorView& x, std::span<std::byte> out) {
  return encode_next(x, codec_, out, streams_);
}

std::vector<std::byte> Encoder::encode(const TensorView& x) {
  return into_vector(x, codec_, [&](const Codec& chosen, std::span<std::byte> out) {
    return encode_next(x, chosen, out, streams_);
  });
}

}  // namespace thinwire
