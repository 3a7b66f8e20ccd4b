#include "swarm/part_mean.h"

#include <algorithm>

#include "codec/envelope.h"
#include "swarm/round_plan.h"
#include "transport/rpc_service.h"

namespace thinwire::p2p {

PartMean::PartMean(const std::vector<Term>& terms, bool for_differences) {
  if (terms.empty()) throw DecodeError("no sender has any weight");
  double total = 0;
  for (const Term& term : terms) {
    const Envelope envelope = Envelope::open(term.bytes.bytes());
    const auto& [dtype, shape, codec, seed] = envelope.info;
    if (terms_.empty()) std::tie(dtype_, shape_) = std::tie(dtype, shape);
    if (dtype != dtype_ || shape != shape_ || !is_floating(dtype) ||
        count_of(shape) > kMaxPartValues)
      throw DecodeError("its senders' tensors do not match");
    if (codec.low_rank() != nullptr) {
      const TensorView expanded = allocate_scratch(accumulator_dtype(dtype));
      decode(term.bytes.bytes(), expanded);
      terms_.push_back(Operand::dense(expanded));
    } else {  // TLS has authenticated the payload, so its checksum is not verified.
      codecs_.push_back(codec);
      terms_.push_back(envelope.operand(term.bytes.bytes()));
    }
    total += term.weight;
  }

  std::vector<Operand> inputs = terms_;
  const bool equal_weights =
      std::ranges::count(terms, terms[0].weight, &Term::weight) == std::ssize(terms);
  for (std::size_t i = 0; !equal_weights && i < terms.size(); ++i)
    inputs[i].weight = terms[i].weight / total;
  const DType dtype = for_differences ? accumulator_dtype(dtype_) : dtype_;
  mean_ = sum(inputs, equal_weights ? static_cast<int>(inputs.size()) : 1, dtype);
  if (all_finite(*mean_)) return;
  // The sum may have overflowed although the mean fits, so retry with each term scaled first.
  for (std::size_t i = 0; i < terms.size(); ++i) inputs[i].weight = terms[i].weight / total;
  mean_ = sum(inputs, 1, dtype);
  if (!all_finite(*mean_)) throw DecodeError("the mean is not finite");
}

Buffer PartMean::encode(const Codec& codec, std::uint64_t seed) {
  const Operand mean = Operand::dense(*mean_);
  return encoded(mean.dtype == dtype_ ? *mean_ : sum({&mean, 1}, 1, dtype_), codec, seed);
}

Buffer PartMean::difference(std::size_t term, const Codec& codec, std::uint64_t seed) {
  std::array inputs{Operand::dense(*mean_), terms_.at(term)};
  inputs[1].weight = -1;
  const TensorView values = sum(inputs, 1, dtype_);
  if (!all_finite(values)) throw DecodeError("a difference overflows its dtype");
  Buffer bytes = encoded(values, codec, seed);
  buffers_.pop_back();  // Frees the scratch buffer of `values`.
  return bytes;
}

TensorView PartMean::allocate_scratch(DType dtype) {
  return {buffers_.emplace_back(RpcService::allocate(count_of(shape_) * item_size(dtype))).data(),
          dtype, shape_};
}

TensorView PartMean::sum(std::span<const Operand> inputs, int divisor, DType dtype) {
  TensorView out = allocate_scratch(dtype);
  run({.count = out.count(), .inputs = inputs, .divisor = divisor, .decoded = Operand::dense(out)});
  return out;
}

}  // namespace thinwire::p2p
