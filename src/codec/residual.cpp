#include "codec/residual.h"

#include <algorithm>

#include "codec/tile_math.h"
#include "core/float_mode.h"

namespace thinwire {
namespace {

const Codec& codec_for(int bits) {
  // Never destroyed: an operation may still be running when main returns.
  static const auto* const codecs = new Codec[2]{"none", "int8"};
  return codecs[bits == 8];
}

}  // namespace

std::size_t Residual::size_of(std::size_t count, int bits) {
  return payload_bound(codec_for(bits), DType::kFloat32, count);
}

Operand Residual::operand() const {
  return Operand::encoded(codec_for(bits_), DType::kFloat32, count_, bytes_.data(), {});
}

bool Residual::is_finite() const {
  const Operand values = operand();
  return run({.count = count_, .inputs = {&values, 1}, .check_finite = true});
}

std::shared_ptr<Residual> Residual::widened() const {
  auto copy = std::make_shared<Residual>(count_, 32);
  const Operand values = operand();
  run({.count = count_, .inputs = {&values, 1}, .decoded = copy->operand()});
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
