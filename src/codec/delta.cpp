#include "codec/delta.h"

#include "thinwire/codec/encode.h"

namespace thinwire {

std::optional<std::span<std::byte>> DeltaCoder::encode(const Summand& values, const Codec& codec,
                                                       std::uint64_t seed,
                                                       const TensorView& scratch,
                                                       std::span<std::byte> out) {
  weighted_sum(scratch, {values, {reference.view(), -1}});
  const std::span<std::byte> message = thinwire::encode(scratch, codec, out, seed);
  decode(message, scratch);
  weighted_sum(scratch, {{reference.view()}, {scratch}});
  if (!all_finite(scratch)) return std::nullopt;
  copy_values(reference.view(), scratch);
  ++count;
  return message;
}

bool DeltaCoder::apply(std::uint64_t index, const TensorView& difference) {
  if (index != 0 && index != count) return false;
  const bool restarts = index != count;
  weighted_sum(reference.view(), {{reference.view(), restarts ? 0.0 : 1.0}, {difference}});
  count = index + 1;
  return true;
}

}  // namespace thinwire
