#include "codec/gpu/payload.h"

namespace thinwire::gpu {
namespace {

bool is_aligned_on_device(const std::byte* bytes, Place place) {
  return is_on_device(bytes, place) && reinterpret_cast<std::uintptr_t>(bytes) % 4 == 0;
}

}  // namespace

int coding_device(const TensorView& x, const Codec& codec) {
  return !x.place().on_host() && has_kernels(x.dtype(), codec) ? x.place().device : -1;
}

bool is_on_device(const std::byte* bytes, Place place) {
  return !place.on_host() && runtime().is_device_memory(bytes, place);
}

StatusBuffer::KernelStatus write_payload(const TensorView& x, const Codec& codec,
                                         std::uint64_t seed, const Feedback& feedback,
                                         std::span<std::byte> payload) {
  const Place place = x.place();
  const Memory staging =
      is_aligned_on_device(payload.data(), place) ? nullptr : allocate(payload.size(), place);
  const StatusBuffer status(place);
  const Operand input = Operand::dense(x);
  Launcher launcher(place);
  launcher.add({.count = x.count(),
                .inputs = {&input, 1},
                .encoded = Operand::encoded(codec, x.dtype(), x.count(),
                                            staging ? staging.get() : payload.data(), {seed}),
                .precision = x.dtype(),
                .feedback = feedback},
               &status.on_device()->flagged, &status.on_device()->checksum);
  launcher.launch();
  if (staging) runtime().copy(payload.data(), staging.get(), payload.size(), place);
  return status.read();
}

bool read_payload(std::span<const std::byte> payload, std::uint64_t checksum, const Codec& codec,
                  DType dtype, std::uint64_t seed, const TensorView& out) {
  const Place place = out.place();
  const Memory copy =
      is_aligned_on_device(payload.data(), place) ? nullptr : upload(payload, place);
  if (copy) payload = {copy.get(), payload.size()};
  const StatusBuffer status(place);
  add_checksum(payload, &status.on_device()->checksum, place);
  if (status.read().checksum != checksum) return false;

  const Operand input = Operand::encoded(codec, dtype, out.count(), payload.data(), {seed});
  Launcher launcher(place);
  launcher.add({.count = out.count(),
                .inputs = {&input, 1},
                .decoded = Operand::dense(out),
                .precision = dtype},
               nullptr);
  launcher.launch();
  return true;
}

}  // namespace thinwire::gpu
