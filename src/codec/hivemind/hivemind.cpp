#include "thinwire/codec/hivemind.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "codec/envelope.h"
#include "codec/gpu/memory.h"
#include "codec/hivemind/buffer.h"
#include "codec/hivemind/message.h"
#include "core/require.h"

namespace thinwire::hivemind {
namespace {

// In the order of Compression.
constexpr std::array<std::string_view, 6> kCodecs{"none",      "meanstd16", "fp16",
                                                  "quantile8", "uniform8",  "blockwise8"};

// Empty where there is no such dtype.
std::string_view name_of(DType dtype, bool complex) {
  if (!complex) return dtype_name(dtype);
  return dtype == DType::kFloat32 ? "complex64" : dtype == DType::kFloat64 ? "complex128" : "";
}

bool accepts(Compression compression, DType dtype, bool complex) {
  if (compression == Compression::kNone) return true;
  const bool in_16_bits =
      compression == Compression::kFloat16 || compression == Compression::kMeanStd;
  return is_floating(dtype) && !complex && !(in_16_bits && dtype == DType::kBFloat16);
}

// A message that is yet to be written.
struct Draft {
  Draft(DType dtype, const Shape& shape, const Codec& codec, Options options)
      : contents{Compression::kNone, dtype, shape},
        message{.shape = shape,
                .requires_grad = options.requires_grad,
                .dtype = name_of(dtype, options.complex)} {
    if (options.complex) {
      require(!message.dtype.empty() && !shape.empty() && shape.back() == 2,
              "complex numbers are pairs of float32 or float64");
      message.shape.pop_back();
    }
    message.compression = std::find(kCodecs.begin(), kCodecs.end(), codec.name()) - kCodecs.begin();
    if (message.compression == kCodecs.size()) {
      throw std::invalid_argument(
          cat("hivemind has no codec '", codec.name(), "': it has ", join(kCodecs)));
    }
    contents.compression = static_cast<Compression>(message.compression);
    if (!accepts(contents.compression, dtype, options.complex)) {
      throw std::invalid_argument(
          cat("hivemind's ", codec.name(), " takes no ", message.dtype, " tensor: use 'none'"));
    }
    require(std::ranges::all_of(shape, [](std::int64_t length) { return length <= UINT32_MAX; }),
            "hivemind's axes have fewer than 2^32 values");
    contents.widened = codec.exact() && dtype == DType::kBFloat16 && !options.raw_bfloat16;
    prefix = Message::prefix(contents.buffer_size());
    suffix = message.suffix();
  }

  std::size_t size() const { return prefix.size() + contents.buffer_size() + suffix.size(); }

  Contents contents;
  Message message;
  std::vector<std::byte> prefix;
  std::vector<std::byte> suffix;
};

struct Opened {
  explicit Opened(std::span<const std::byte> data) : message(Message::parse(data)) {
    if (message.compression >= kCodecs.size()) {
      reject(cat("its compression, number ", message.compression, ", is unknown"));
    }
    contents = {static_cast<Compression>(message.compression), find_dtype(), message.shape};
    if (complex) contents.shape.push_back(2);
    if (!accepts(contents.compression, contents.dtype, complex)) {
      reject(cat("no ", message.dtype, " tensor is stored as ", kCodecs[message.compression]));
    }
    try {
      const std::size_t count = count_of(contents.shape);
      contents.widened = contents.compression == Compression::kNone &&
                         contents.dtype == DType::kBFloat16 && message.buffer.size() != 2 * count;
    } catch (const std::invalid_argument& error) {
      reject(error.what());
    }
    check_buffer(contents, message.buffer);
  }

  DType find_dtype() {
    if (message.dtype.empty()) reject("it names no dtype");
    complex = message.dtype.starts_with("complex");
    for (std::size_t number = 0; number < kDTypeCount; ++number) {
      const auto dtype = static_cast<DType>(number);
      if (name_of(dtype, complex) == message.dtype) return dtype;
    }
    reject(cat("its dtype, '", printable(message.dtype, 40), "', is unknown"));
  }

  Message message;
  Contents contents{};
  bool complex = false;
};

}  // namespace

std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec, Options options) {
  return Draft(dtype, shape, codec.choose({dtype, shape}), options).size();
}

std::span<std::byte> dumps(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                           Options options) {
  const Codec chosen = codec.use({x.dtype(), x.shape()});
  const Draft draft(x.dtype(), x.shape(), chosen, options);
  out = room_for(x, chosen, draft.size(), out);
  std::ranges::copy(draft.prefix, out.begin());
  std::optional<gpu::Staged> staged;
  if (!x.place().on_host()) staged.emplace(x, /*on_host=*/true, x.place()).fetch();
  write_buffer(draft.contents, staged ? staged->view() : x, out.data() + draft.prefix.size());
  std::ranges::copy(draft.suffix, out.last(draft.suffix.size()).begin());
  return out;
}

std::vector<std::byte> dumps(const TensorView& x, const Policy& codec, Options options) {
  const Codec chosen = codec.use({x.dtype(), x.shape()});
  std::vector<std::byte> out(hivemind::encoded_size(x.dtype(), x.shape(), chosen, options));
  dumps(x, chosen, out, options);
  return out;
}

Info inspect(std::span<const std::byte> data) {
  const auto [message, contents, complex] = Opened(data);
  const bool raw = contents.dtype == DType::kBFloat16 && !contents.widened &&
                   contents.compression == Compression::kNone;
  return {contents.dtype,
          contents.shape,
          kCodecs[message.compression],
          {message.requires_grad, raw, complex}};
}

void loads(std::span<const std::byte> data, const TensorView& out) {
  const Opened opened(data);
  check_decoded(out, opened.contents.dtype, opened.contents.shape, data);
  if (out.place().on_host()) return read_buffer(opened.contents, opened.message.buffer, out);
  const gpu::Staged staged(out, /*on_host=*/true, out.place());
  read_buffer(opened.contents, opened.message.buffer, staged.view());
  staged.deliver();
  gpu::runtime().synchronize(out.place());
}

}  // namespace thinwire::hivemind
