#pragma once

// A base class that runs the loop over a format's blocks.

#include <algorithm>

#include "codec/format.h"

namespace thinwire {

/// A format whose subclass only encodes and decodes one block. Only the last block may be short.
class BlockFormat : public Format {
 public:
  explicit BlockFormat(std::size_t block) : block_(block) {}

  std::size_t block_length() const final { return block_; }
  std::size_t encoded_size(std::size_t count) const final {
    const std::size_t rest = count % block_;
    return count / block_ * block_bytes(block_) + (rest > 0 ? block_bytes(rest) : 0);
  }
  void encode(std::span<const float> values, Noise /*noise*/, std::byte* out) const final {
    const std::size_t size = block_bytes(block_);
    for (std::size_t i = 0; i < values.size(); i += block_, out += size) {
      encode_block(values.subspan(i, std::min(block_, values.size() - i)), out);
    }
  }
  void decode(const std::byte* in, Noise /*noise*/, std::span<float> out, Write write) const final {
    const std::size_t size = block_bytes(block_);
    for (std::size_t i = 0; i < out.size(); i += block_, in += size) {
      decode_block(in, out.subspan(i, std::min(block_, out.size() - i)), write);
    }
  }

 private:
  /// The encoded size of a block of `count` values.
  virtual std::size_t block_bytes(std::size_t count) const = 0;
  virtual void encode_block(std::span<const float> values, std::byte* out) const = 0;
  virtual void decode_block(const std::byte* in, std::span<float> out, Write write) const = 0;

  std::size_t block_;  ///< Values in a full block.
};

}  // namespace thinwire
