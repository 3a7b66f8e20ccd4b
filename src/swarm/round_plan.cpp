#include "swarm/round_plan.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "codec/envelope.h"
#include "codec/gpu/memory.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "transport/rpc_service.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxSchemaLength = 300;
constexpr std::size_t kMaxParts = std::size_t{1} << 22;

// A reply has no error feedback, so its codec must lose little or be unbiased.
Codec default_reply_codec(const Codec& codec) {
  if (!codec.has_feedback() && codec.low_rank() == nullptr) return codec;
  const bool at_least_8_bits = codec.low_rank() == nullptr && codec.ratio(DType::kFloat32) >= 0.25;
  return at_least_8_bits ? Codec(codec.format_name()) : Codec("eden4");
}

TensorView slice(const TensorView& flat, std::size_t first, Shape shape) {
  return TensorView(flat.data() + first * item_size(flat.dtype()), flat.dtype(), std::move(shape))
      .at(flat.place());
}

// Moves GPU work to the library's own stream. On the caller's stream, each part would wait for
// everything that the caller has queued since.
Place internal_place(Place caller_place) {
  if (caller_place.on_host()) return caller_place;
  gpu::runtime().synchronize(caller_place);
  return gpu::internal_stream(caller_place.device);
}

// The address ranges of the outputs so far, from start to end.
using Extents = std::map<std::intptr_t, std::intptr_t>;

void check_tensor(const Part& tensor, Extents& outputs) {
  const TensorView& x = tensor.x;
  const TensorView& out = tensor.out ? *tensor.out : x;
  if (!is_floating(x.dtype()))
    throw std::invalid_argument(cat("a mean needs floats, not ", describe(x.dtype(), x.shape())));
  out.check_writable();
  if (out.dtype() != x.dtype() || out.shape() != x.shape() ||
      out.place().device != x.place().device || (out.overlaps(x) && !out.aliases(x))) {
    throw std::invalid_argument(
        cat("out must be a separate ", describe(x.dtype(), x.shape()), " on the same device"));
  }
  if (out.count() == 0) return;
  // Strided views may interleave without overlapping, so only their first values are compared.
  const auto first = reinterpret_cast<std::intptr_t>(out.data());
  const std::intptr_t end = out.contiguous() ? out.extent().second : first + 1;
  const auto next = outputs.lower_bound(end);
  if (next != outputs.begin() && std::prev(next)->second > first)
    throw std::invalid_argument("a tensor is in the list twice, or overlaps another");
  outputs.emplace(first, end);
}

}  // namespace

RoundPlan::RoundPlan(const std::vector<Part>& tensors, const RoundOptions& options)
    : alpha_(options.alpha) {
  Extents outputs;
  std::vector<std::string> descriptions;
  for (const Part& tensor : tensors) {
    check_tensor(tensor, outputs);
    const TensorView& x = tensor.x;
    const TensorInfo info{x.dtype(), x.shape(), tensor.key, names_.size(), tensor.role};
    const Codec chosen = tensor.codec.choose(info).for_dtype(x.dtype());
    // With difference replies the encoding error stays in the tensor, so error feedback would send
    // that error twice.
    const Codec codec = options.reply == ReplyMode::kMean ? chosen : chosen.without_feedback();
    const Codec reply = options.reply_codec ? options.reply_codec->choose(info).for_dtype(x.dtype())
                                            : default_reply_codec(chosen);
    if (codec.remembers() && options.key.empty())
      throw std::invalid_argument(
          cat("'", codec.name(), "' keeps state between calls: give a key"));
    if (reply.has_feedback() || reply.low_rank() != nullptr)
      throw std::invalid_argument(cat("a reply can keep no state, as '", reply.name(), "' would"));
    const std::string name = tensor.key.empty() ? cat(info.position) : tensor.key;
    if (codec.remembers() && std::ranges::count(names_, name) > 0)
      throw std::invalid_argument(cat("two tensors have the key '", printable(name), "'"));
    names_.push_back(name);
    descriptions.push_back(cat(
        tensor.key, tensor.key.empty() ? "" : " ", describe(x.dtype(), x.shape()), " as ",
        codec.name(), reply == default_reply_codec(chosen) ? "" : " and back as " + reply.name()));

    TensorView input = x.at(internal_place(x.place()));
    TensorView output = tensor.out ? tensor.out->at(internal_place(tensor.out->place())) : input;
    if (!input.contiguous() || !output.contiguous()) {
      input = contiguous_copies_.emplace_back(x.dtype(), x.shape(), input.place()).view();
      copy_values(input, x);
      write_backs_.emplace_back(std::exchange(output, input), input);
    }
    finite_ = finite_ && (x.count() == 0 || all_finite(input));
    split(info.position, input, output, codec, reply, options.part_bytes);
  }

  const std::string list = join(descriptions);
  schema_ = cat("[",
                list.size() > kMaxSchemaLength
                    ? cat(list.substr(0, kMaxSchemaLength), "... of hash ", hash(list))
                    : list,
                "] in parts of ", options.part_bytes, " bytes, with replies of the ",
                options.reply == ReplyMode::kMean ? "mean" : "difference");
}

void RoundPlan::split(std::size_t position, const TensorView& input, const TensorView& output,
                      Codec codec, const Codec& reply_codec, std::size_t part_bytes) {
  const std::size_t count = input.count();
  if (count == 0) return;
  // "lowrank" treats each part as a matrix, so its parts have whole rows, and as many as possible.
  codec = codec.with_columns(input.shape().empty() ? 1 : input.shape().back());
  if (codec.low_rank() != nullptr && codec.low_rank()->columns > kMaxPartValues) codec = Codec();
  codec = codec.for_matrix(count);
  const std::size_t row = codec.low_rank() != nullptr ? codec.low_rank()->columns : 1;

  const double value_bytes =
      static_cast<double>(item_size(input.dtype())) * codec.ratio(input.dtype());
  const double values_per_part =
      codec.low_rank() != nullptr
          ? kMaxPartValues
          : std::min<double>(static_cast<double>(part_bytes) / value_bytes, kMaxPartValues);
  const std::size_t part_size =
      std::max(static_cast<std::size_t>(values_per_part) / row * row, row);
  if (parts_.size() + count / part_size > kMaxParts)
    throw std::invalid_argument("there are too many parts: raise part_bytes");
  for (std::size_t first = 0; first < count; first += part_size) {
    const auto length = static_cast<std::int64_t>(std::min(part_size, count - first));
    const auto columns = static_cast<std::int64_t>(row);
    const Shape shape =
        codec.low_rank() != nullptr ? Shape{length / columns, columns} : Shape{length};
    parts_.push_back({{position, first / part_size, part_size},
                      slice(input, first, shape),
                      slice(output, first, shape),
                      codec,
                      reply_codec,
                      static_cast<std::size_t>(static_cast<double>(length) * value_bytes)});
  }
}

Buffer RoundPlan::encode(const TensorPart& part, Streams& streams, std::uint64_t seed) const {
  const TensorView& x = part.input;
  if (!part.codec.remembers()) return encoded(x, part.codec, seed);
  const std::string stream = cat(names_[part.location.tensor], " part ", part.location.index);
  const Buffer buffer = RpcService::allocate(encoded_size(x.dtype(), x.shape(), part.codec));
  return buffer.first(
      encode_next(x, part.codec, {buffer.data(), buffer.size()}, streams, stream).size());
}

void RoundPlan::decode_as_trial(const TensorPart& part, const Buffer& payload) {
  decode(payload.bytes(), Array(part.input.dtype(), part.input.shape(), {}).view());
}

void RoundPlan::check_reply(const TensorPart& part, const Buffer& reply) {
  const Envelope envelope = Envelope::open(reply.bytes());
  if (envelope.info.dtype != part.input.dtype() || envelope.info.shape != part.input.shape())
    throw DecodeError("its reply does not fit the part");
  envelope.verify(reply.bytes());
  // A failure in `apply` would leave the round half applied.
  if (envelope.info.codec.custom() != nullptr) decode_as_trial(part, reply);
}

void RoundPlan::apply(const TensorPart& part, const Buffer& reply, bool is_difference) const {
  const auto& [location, input, output, codec, reply_codec, expected_bytes] = part;
  if (reply.size() == 0) return output.aliases(input) ? void() : copy_values(output, input);
  if (!is_difference && (alpha_ == 1 || !finite_)) return decode(reply.bytes(), output);
  const Array values(input.dtype(), input.shape(), input.place());
  decode(reply.bytes(), values.view());
  weighted_sum(output, {{input, is_difference ? 1 : 1 - alpha_}, {values.view(), alpha_}});
}

void RoundPlan::finish() const {
  for (const auto& [tensor, contiguous_copy] : write_backs_) copy_values(tensor, contiguous_copy);
}

}  // namespace thinwire::p2p
