#include "codec/residual.h"

#include <algorithm>

#include "codec/gpu/memory.h"
#include "codec/tile_math.h"
#include "core/float_mode.h"

namespace thinwire {
namespace {

const Codec& codec_for(int bits) {
  // The codecs are never destroyed, as an operation may still be running when main returns.
  static const auto* const codecs = new Codec[3]{"int8", "bf16", "none"};
  return codecs[bits / 16];
}

}  // namespace

std::size_t Residual::size_of(std::size_t count, int bits) {
  return payload_bound(codec_for(bits), DType::kFloat32, count);
}

Residual::Residual(std::size_t count, int bits, int device)
    : count_(count), bits_(bits), device_(device) {
  const std::size_t size = size_of(count, bits);
  bytes_ = device < 0 ? gpu::Memory(new std::byte[size](), std::default_delete<std::byte[]>())
                      : allocate_on_device(size, device);
}

Residual::Residual(std::size_t count, int bits, int device, const DeviceAllocation& allocation,
                   const Residual* values)
    : count_(count), bits_(bits), device_(device), bytes_(allocation.memory) {
  const Place place{device, allocation.stream};
  values != nullptr ? gpu::runtime().copy(bytes_.get(), values->bytes_.get(), bytes().size(), place)
                    : gpu::runtime().clear(bytes_.get(), bytes().size(), place);
}

Operand Residual::operand() const {
  return Operand::encoded(codec_for(bits_), DType::kFloat32, count_, bytes_.get(), {});
}

bool Residual::is_finite() const {
  const Operand values = operand();
  return run({.count = count_, .inputs = {&values, 1}, .check_finite = true});
}

std::shared_ptr<Residual> Residual::to_device(std::shared_ptr<Residual> residual, int device,
                                              bool widen) {
  if (residual && widen && residual->bits_ != 32) {
    const auto narrow = to_device(residual, -1);
    const Operand values = narrow->operand();
    residual = std::make_shared<Residual>(narrow->count_, 32);
    run({.count = narrow->count_, .inputs = {&values, 1}, .decoded = residual->operand()});
  }
  if (!residual || residual->device_ == device) return residual;
  if (device >= 0) residual = to_device(residual, -1);
  auto copy = std::make_shared<Residual>(residual->count_, residual->bits_, device);
  const Place place = gpu::internal_stream(std::max(device, residual->device_));
  gpu::runtime().copy(copy->bytes_.get(), residual->bytes_.get(), copy->bytes().size(), place);
  gpu::runtime().synchronize(place);
  return copy;
}

void carry_over(const Feedback& feedback, std::size_t first, std::size_t count) {
  const auto& [before, after, gain, beta] = feedback;
  if (!after) return;
  const DefaultFloatMode float_mode;
  float tile[16 * Residual::kBlock] = {};
  for (const std::size_t end = first + count; first < end; first += std::size(tile)) {
    const std::span values(tile, std::min(std::size(tile), end - first));
    if (before) before->format().decode(before->address(first), {}, values, Write::kSet);
    if (gain != 1) tile_math::scale(values, gain);
    after->format().encode(values, {}, after->address(first));
  }
}

}  // namespace thinwire
