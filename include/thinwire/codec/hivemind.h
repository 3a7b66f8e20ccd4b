#pragma once

// hivemind's serialized `Tensor` message. Its six codecs go by the names "none", "fp16",
// "meanstd16", "uniform8", "quantile8" and "blockwise8", and take no options here.

#include "thinwire/codec/chunked.h"
#include "thinwire/codec/policy.h"

namespace thinwire::hivemind {

struct Options {
  bool requires_grad = false;
  /// Under "none", bfloat16 goes as its own 16 bits, and not as float32 as hivemind sends it.
  bool raw_bfloat16 = false;
  /// The tensor's last axis holds the two parts of a complex number. Only "none" takes those.
  bool complex = false;
};

struct Info {
  DType dtype = DType::kFloat32;
  Shape shape;  ///< With a last axis of 2 if the numbers are complex.
  Codec codec;
  Options options;
};

/// As `thinwire::encoded_size` and `encode`. A codec or dtype for which hivemind has no form throws
/// `std::invalid_argument`.
std::size_t encoded_size(DType dtype, const Shape& shape, const Policy& codec,
                         Options options = {});
std::span<std::byte> dumps(const TensorView& x, const Policy& codec, std::span<std::byte> out,
                           Options options = {});
std::vector<std::byte> dumps(const TensorView& x, const Policy& codec, Options options = {});

/// As `thinwire::inspect` and `decode`. The message has no checksum, so only its form is checked.
Info inspect(std::span<const std::byte> data);
void loads(std::span<const std::byte> data, const TensorView& out);

/// Messages with `chunk_bytes` of the buffer each. The first has the other fields, and their count.
std::vector<std::vector<std::byte>> split_chunks(std::span<const std::byte> data,
                                                 std::size_t chunk_bytes = kStreamChunkBytes);

/// As `thinwire::ChunkJoiner`, but it cannot tell that chunks are damaged or out of order.
class ChunkJoiner {
 public:
  std::optional<std::vector<std::byte>> add(std::span<const std::byte> chunk);
  void finish() const;

 private:
  std::vector<std::byte> first_;
  std::vector<std::byte> buffer_;
  std::size_t missing_ = 0;
};

}  // namespace thinwire::hivemind
