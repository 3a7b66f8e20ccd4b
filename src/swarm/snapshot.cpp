// A snapshot's bytes are the metadata and then each encoded tensor. Each of these sections is a
// 64-bit size, the content, and zeros up to a multiple of 8 bytes.

#include "thinwire/swarm/snapshot.h"

#include <algorithm>

#include "core/bytes.h"
#include "core/sha256.h"
#include "thinwire/codec/encode.h"

namespace thinwire {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

std::size_t padded_size(std::size_t size) { return kWord + round_up(size, kWord); }

}  // namespace

Snapshot::Snapshot(std::string_view metadata, const std::vector<Part>& tensors, Version version)
    : version_(version) {
  std::vector<Codec> codecs;
  std::size_t max_size = padded_size(metadata.size());
  for (const Part& tensor : tensors) {
    const TensorView& x = tensor.x;
    const Codec chosen =
        tensor.codec.use({x.dtype(), x.shape(), tensor.key, codecs.size(), tensor.role});
    max_size +=
        padded_size(encoded_size(x.dtype(), x.shape(), codecs.emplace_back(chosen.format_name())));
  }
  bytes_ = Buffer::of_size(max_size);
  std::span<std::byte> rest(bytes_.data(), max_size);
  const auto finish_section = [&rest](std::size_t size) {
    store<std::uint64_t>(rest.data(), size);
    std::ranges::fill(rest.first(padded_size(size)).subspan(kWord + size), std::byte());
    rest = rest.subspan(padded_size(size));
  };
  std::ranges::copy(bytes_of(metadata), rest.data() + kWord);
  finish_section(metadata.size());
  for (std::size_t i = 0; i < tensors.size(); ++i)
    finish_section(encode(tensors[i].x, codecs[i], rest.subspan(kWord), /*seed=*/i).size());
  bytes_ = bytes_.first(max_size - rest.size());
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
    reader.get_bytes(padded_size(bytes.size()) - kWord - bytes.size());
    return bytes;
  };
  metadata_ = text_of(next());
  while (!reader.rest().empty()) inspect(tensors_.emplace_back(next()));
}

}  // namespace thinwire
