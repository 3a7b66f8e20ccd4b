// Implements the splitting and joining of encoded tensors (thinwire/codec/chunked.h).

#include "thinwire/codec/chunked.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codec/envelope.h"
#include "core/bytes.h"

namespace thinwire {

std::vector<std::span<const std::byte>> split_chunks(std::span<const std::byte> data,
                                                     std::size_t chunk_bytes) {
  if (chunk_bytes == 0) throw std::invalid_argument("chunk_bytes must be at least 1");
  std::size_t header_size = data.size() - Envelope::open(data).payload_size;
  std::vector<std::span<const std::byte>> chunks;
  for (; !data.empty(); header_size = 0) {
    chunks.push_back(data.first(header_size + std::min(chunk_bytes, data.size() - header_size)));
    data = data.subspan(chunks.back().size());
  }
  return chunks;
}

std::optional<std::vector<std::byte>> ChunkJoiner::add(std::span<const std::byte> chunk) {
  std::span<const std::byte> payload = chunk;
  if (missing_ == 0) {
    ByteReader reader(chunk, begun_ ? "chunk after the end of a tensor" : "first chunk");
    missing_ = Envelope::read(reader).payload_size;
    payload = reader.rest();
    begun_ = true;
  }
  if (payload.size() > missing_) {
    throw DecodeError("invalid stream: its chunks hold more than the tensor that they began");
  }
  // No memory is reserved in advance, because the payload size in the header is untrusted.
  bytes_.insert(bytes_.end(), chunk.begin(), chunk.end());
  missing_ -= payload.size();
  if (missing_ > 0) return std::nullopt;
  std::vector<std::byte> whole = std::exchange(bytes_, {});
  Envelope::open(whole).verify(whole);
  return whole;
}

void ChunkJoiner::finish() const {
  if (!begun_) throw DecodeError("invalid stream: it has no chunks");
  if (missing_ > 0) {
    throw DecodeError(cat("invalid stream: it ends with ", missing_, " bytes of a tensor missing"));
  }
}

}  // namespace thinwire
