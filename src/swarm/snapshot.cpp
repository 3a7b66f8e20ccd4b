#include "thinwire/swarm/snapshot.h"

#include <algorithm>

#include "core/bytes.h"
#include "core/sha256.h"
#include "thinwire/codec/encode.h"

// The metadata and then each tensor: a 64-bit size, the bytes, and zeros up to a multiple of 8.

namespace thinwire {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

std::size_t room_for(std::size_t size) { return kWord + round_up(size, kWord); }

}  // namespace

Snapshot::Snapshot(std::string_view metadata, const std::vector<Part>& tensors, Version version)
    : version_(version) {
  std::vector<Codec> codecs;
  std::size_t bound = room_for(metadata.size());
  for (const Part& tensor : tensors) {
    const TensorView& x = tensor.x;
    const Codec chosen =
        tensor.codec.use({x.dtype(), x.shape(), tensor.key, codecs.size(), tensor.role});
    bound +=
        room_for(encoded_size(x.dtype(), x.shape(), codecs.emplace_back(chosen.format_name())));
  }
  bytes_ = Buffer::of_size(bound);
  std::span<std::byte> rest(bytes_.data(), bound);
  const auto seal = [&rest](std::size_t size) {
    store<std::uint64_t>(rest.data(), size);
    std::ranges::fill(rest.first(room_for(size)).subspan(kWord + size), std::byte());
    rest = rest.subspan(room_for(size));
  };
  std::ranges::copy(bytes_of(metadata), rest.data() + kWord);
  seal(metadata.size());
  for (std::size_t i = 0; i < tensors.size(); ++i)
    seal(encode(tensors[i].x, codecs[i], rest.subspan(kWord), /*seed=*/i).size());
  bytes_ = bytes_.first(bound - rest.size());
  digest_ = Sha256::of(bytes_.bytes());
  index();
}

Snapshot::Snapshot(Buffer bytes, const Digest& digest, Version version)
    : bytes_(std::move(bytes)), digest_(digest), version_(version) {
  index();
}

void Snapshot::index() {
  ByteReader reader(bytes_.bytes(), "snapshot");
  const auto next = [&reader] {
    const auto bytes = reader.get_bytes(reader.get<std::uint64_t>());
    reader.get_bytes(room_for(bytes.size()) - kWord - bytes.size());
    return bytes;
  };
  metadata_ = text_of(next());
  while (!reader.rest().empty()) inspect(tensors_.emplace_back(next()));
}

}  // namespace thinwire
