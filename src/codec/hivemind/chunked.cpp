// Splits hivemind messages into chunks for streaming, and joins them again.

#include <algorithm>
#include <stdexcept>

#include "codec/hivemind/message.h"
#include "core/bytes.h"
#include "thinwire/codec/hivemind.h"

namespace thinwire::hivemind {

std::vector<std::vector<std::byte>> split_chunks(std::span<const std::byte> data,
                                                 std::size_t chunk_bytes) {
  if (chunk_bytes == 0) throw std::invalid_argument("chunk_bytes must be at least 1");
  inspect(data);
  Message chunk = Message::parse(data);
  std::span<const std::byte> rest = chunk.buffer;
  chunk.chunks = rest.empty() ? 0 : (rest.size() - 1) / chunk_bytes + 1;
  if (chunk.chunks > INT32_MAX) throw std::invalid_argument("that would be too many chunks");
  std::vector<std::vector<std::byte>> chunks;
  do {
    chunk.buffer = rest.first(std::min(chunk_bytes, rest.size()));
    rest = rest.subspan(chunk.buffer.size());
    chunks.push_back(chunk.serialize());
    chunk = {};
  } while (!rest.empty());
  return chunks;
}

std::optional<std::vector<std::byte>> ChunkJoiner::add(std::span<const std::byte> chunk) {
  const Message message = Message::parse(chunk);
  // Only the first chunk of a tensor has a dtype.
  if (!message.dtype.empty()) {
    if (missing_ > 0) finish();
    if (message.chunks > INT32_MAX) reject("its count of chunks is out of range");
    first_.assign(chunk.begin(), chunk.end());
    buffer_.clear();
    missing_ = std::max<std::size_t>(message.chunks, 1);
  } else if (missing_ == 0) {
    reject(first_.empty() ? "its first chunk is missing" : "it has a chunk more than it announced");
  }
  buffer_.insert(buffer_.end(), message.buffer.begin(), message.buffer.end());
  if (--missing_ > 0) return std::nullopt;

  Message whole = Message::parse(first_);
  whole.buffer = buffer_;
  whole.chunks = 0;
  std::vector<std::byte> bytes = whole.serialize();
  inspect(bytes);
  return bytes;
}

void ChunkJoiner::finish() const {
  if (first_.empty()) reject("the stream has no chunks");
  if (missing_ > 0) reject(cat("it ends with ", missing_, " of its chunks missing"));
}

}  // namespace thinwire::hivemind
