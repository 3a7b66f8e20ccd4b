#include "swarm/plan.h"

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

constexpr std::size_t kLongestTerms = 300;
constexpr std::size_t kMaxParts = std::size_t{1} << 22;

// Nothing makes up for what a reply loses, so it must be small or unbiased.
Codec default_reply(const Codec& codec) {
  if (!codec.has_feedback() && codec.low_rank() == nullptr) return codec;
  const bool fine = codec.low_rank() == nullptr && codec.ratio(DType::kFloat32) >= 0.25;
  return fine ? Codec(codec.format_name()) : Codec("eden4");
}

TensorView slice(const TensorView& plain, std::size_t first, Shape shape) {
  return TensorView(plain.data() + first * item_size(plain.dtype()), plain.dtype(),
                    std::move(shape))
      .at(plain.place());
}

// On the caller's own stream, each part would wait for all that the caller has queued since.
Place library_place(Place callers) {
  if (callers.on_host()) return callers;
  gpu::runtime().synchronize(callers);
  return gpu::housekeeping(callers.device);
}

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
  // Strided views may interleave, so only their first values are compared.
  const auto first = reinterpret_cast<std::intptr_t>(out.data());
  const std::intptr_t end = out.contiguous() ? out.extent().second : first + 1;
  const auto next = outputs.lower_bound(end);
  if (next != outputs.begin() && std::prev(next)->second > first)
    throw std::invalid_argument("a tensor is in the list twice, or overlaps another");
  outputs.emplace(first, end);
}

}  // namespace

Plan::Plan(const std::vector<Part>& tensors, const RoundOptions& options) : alpha_(options.alpha) {
  Extents outputs;
  std::vector<std::string> accounts;
  for (const Part& tensor : tensors) {
    check_tensor(tensor, outputs);
    const TensorView& x = tensor.x;
    const TensorInfo info{x.dtype(), x.shape(), tensor.key, names_.size(), tensor.role};
    const Codec chosen = tensor.codec.choose(info).for_dtype(x.dtype());
    // A difference leaves the error in the tensor, so feedback would send it twice.
    const Codec codec = options.reply == ReplyMode::kMean ? chosen : chosen.without_feedback();
    const Codec reply = options.reply_codec ? options.reply_codec->choose(info).for_dtype(x.dtype())
                                            : default_reply(chosen);
    if (codec.remembers() && options.key.empty())
      throw std::invalid_argument(
          cat("'", codec.name(), "' keeps state between calls: give a key"));
    if (reply.has_feedback() || reply.low_rank() != nullptr)
      throw std::invalid_argument(cat("a reply can keep no state, as '", reply.name(), "' would"));
    const std::string name = tensor.key.empty() ? cat(info.position) : tensor.key;
    if (codec.remembers() && std::ranges::count(names_, name) > 0)
      throw std::invalid_argument(cat("two tensors have the key '", printable(name), "'"));
    names_.push_back(name);
    accounts.push_back(cat(tensor.key, tensor.key.empty() ? "" : " ",
                           describe(x.dtype(), x.shape()), " as ", codec.name(),
                           reply == default_reply(chosen) ? "" : " and back as " + reply.name()));

    TensorView input = x.at(library_place(x.place()));
    TensorView output = tensor.out ? tensor.out->at(library_place(tensor.out->place())) : input;
    if (!input.contiguous() || !output.contiguous()) {
      input = arrays_.emplace_back(x.dtype(), x.shape(), input.place()).view();
      copy_values(input, x);
      deliveries_.emplace_back(std::exchange(output, input), input);
    }
    finite_ = finite_ && (x.count() == 0 || all_finite(input));
    cut(info.position, input, output, codec, reply, options.part_bytes);
  }

  const std::string list = join(accounts);
  terms_ = cat("[",
               list.size() > kLongestTerms
                   ? cat(list.substr(0, kLongestTerms), "... of hash ", hash(list))
                   : list,
               "] in parts of ", options.part_bytes, " bytes, with replies of the ",
               options.reply == ReplyMode::kMean ? "mean" : "difference");
}

void Plan::cut(std::size_t position, const TensorView& input, const TensorView& output, Codec codec,
               const Codec& reply_codec, std::size_t part_bytes) {
  const std::size_t count = input.count();
  if (count == 0) return;
  // The parts of "lowrank" are matrices, so they have whole rows, and the more the better.
  codec = codec.with_columns(input.shape().empty() ? 1 : input.shape().back());
  if (codec.low_rank() != nullptr && codec.low_rank()->columns > kMaxPartValues) codec = Codec();
  codec = codec.for_matrix(count);
  const std::size_t row = codec.low_rank() != nullptr ? codec.low_rank()->columns : 1;

  const double value_bytes =
      static_cast<double>(item_size(input.dtype())) * codec.ratio(input.dtype());
  const double fitting =
      codec.low_rank() != nullptr
          ? kMaxPartValues
          : std::min<double>(static_cast<double>(part_bytes) / value_bytes, kMaxPartValues);
  const std::size_t part_size = std::max(static_cast<std::size_t>(fitting) / row * row, row);
  if (pieces_.size() + count / part_size > kMaxParts)
    throw std::invalid_argument("there are too many parts: raise part_bytes");
  for (std::size_t first = 0; first < count; first += part_size) {
    const auto length = static_cast<std::int64_t>(std::min(part_size, count - first));
    const auto columns = static_cast<std::int64_t>(row);
    const Shape shape =
        codec.low_rank() != nullptr ? Shape{length / columns, columns} : Shape{length};
    pieces_.push_back({{position, first / part_size, part_size},
                       slice(input, first, shape),
                       slice(output, first, shape),
                       codec,
                       reply_codec,
                       static_cast<std::size_t>(static_cast<double>(length) * value_bytes)});
  }
}

Buffer Plan::encode(const Piece& piece, Streams& streams, std::uint64_t seed) const {
  const TensorView& x = piece.input;
  if (!piece.codec.remembers()) return encoded(x, piece.codec, seed);
  const std::string stream = cat(names_[piece.place.tensor], " part ", piece.place.index);
  const Buffer room = Service::allocate(encoded_size(x.dtype(), x.shape(), piece.codec));
  return room.first(
      encode_next(x, piece.codec, {room.data(), room.size()}, streams, stream).size());
}

void Plan::check_reply(const Piece& piece, const Buffer& reply) {
  const Envelope envelope = Envelope::open(reply.bytes());
  if (envelope.info.dtype != piece.input.dtype() || envelope.info.shape != piece.input.shape())
    throw DecodeError("its reply does not fit the part");
  envelope.verify(reply.bytes());
}

void Plan::apply(const Piece& piece, const Buffer& reply, bool is_difference) const {
  const auto& [place, input, output, codec, reply_codec, usual_bytes] = piece;
  if (reply.size() == 0) return output.aliases(input) ? void() : copy_values(output, input);
  if (!is_difference && (alpha_ == 1 || !finite_)) return decode(reply.bytes(), output);
  const Array values(input.dtype(), input.shape(), input.place());
  decode(reply.bytes(), values.view());
  weighted_sum(output, {{input, is_difference ? 1 : 1 - alpha_}, {values.view(), alpha_}});
}

void Plan::finish() const {
  for (const auto& [tensor, stand_in] : deliveries_) copy_values(tensor, stand_in);
}

}  // namespace thinwire::p2p
