#include <utility>

#include "codec/envelope.h"
#include "codec/gpu/payload.h"
#include "codec/low_rank/factors.h"
#include "thinwire/codec/encode.h"
#include "thinwire/core/trace.h"

namespace thinwire {
namespace {

// From checked bytes on the host, into a tensor there, or for "lowrank" a plain array anywhere.
void read(const Envelope& envelope, std::span<const std::byte> data, const TensorView& out) {
  const auto& [dtype, shape, codec, seed] = envelope.info;
  const auto payload = data.last(envelope.payload_size);
  if (codec.low_rank() != nullptr) {
    const auto factors = std::make_shared<const low_rank::Factors>(
        low_rank::Factors::read(codec, out.count(), payload.data()));
    return expansion(&factors, codec, {out, low_rank::Rounding::of_receiver(dtype), 0, out.count()})
        .run();
  }
  const Operand input = Operand::encoded(codec, dtype, out.count(), payload.data(), {seed});
  run({.count = out.count(),
       .inputs = {&input, 1},
       .decoded = Operand::dense(out),
       .precision = dtype});
}

// Returns false if it is a job for the host, which is also the one to say what is wrong with
// `data`.
bool decode_by_kernels(std::span<const std::byte> data, const TensorView& out) {
  constexpr std::size_t kLongestHeader = 1024;
  std::vector<std::byte> head(std::min(data.size(), kLongestHeader));
  gpu::download(head, data.data(), out.place());
  ByteReader reader(head, "encoded tensor");
  const Envelope envelope = Envelope::read(reader);
  const auto& [dtype, shape, codec, seed] = envelope.info;
  const auto payload = data.subspan(head.size() - reader.rest().size());
  if (codec.low_rank() != nullptr || gpu::coder_of(out, codec) < 0 ||
      !gpu::has_kernels(dtype, codec) || envelope.payload_size != payload.size() ||
      payload.size() != payload_bound(codec, dtype, count_of(shape))) {
    return false;
  }
  check_decoded(out, dtype, shape, data);
  const gpu::Staged staged(out, /*on_host=*/false, out.place());
  if (!gpu::read_payload(payload, envelope.payload_checksum, codec, dtype, seed, staged.view()))
    return false;
  staged.deliver();
  gpu::runtime().synchronize(out.place());
  return true;
}

}  // namespace

EncodedInfo inspect(std::span<const std::byte> data) { return Envelope::open(data).info; }

void decode(std::span<const std::byte> data, const TensorView& out) {
  const trace::Span span("decode", "codecs");
  const Place place = out.place();
  if (!place.on_host() && decode_by_kernels(data, out)) return;
  std::vector<std::byte> copy(gpu::is_on_device(data.data(), place) ? data.size() : 0);
  if (!copy.empty()) gpu::download(copy, std::exchange(data, copy).data(), place);

  const Envelope envelope = Envelope::open(data);
  const EncodedInfo& info = envelope.info;
  check_decoded(out, info.dtype, info.shape, data);
  envelope.verify(data);
  if (place.on_host()) return read(envelope, data, out);
  const gpu::Staged staged(
      out, info.codec.low_rank() == nullptr || gpu::coder_of(out, info.codec) < 0, place);
  read(envelope, data, staged.view());
  staged.deliver();
  gpu::runtime().synchronize(out.place());
}

}  // namespace thinwire
