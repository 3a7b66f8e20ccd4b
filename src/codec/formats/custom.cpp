#include "codec/formats/custom.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <mutex>

#include "codec/options.h"
#include "codec/tile_math.h"
#include "core/bytes.h"
#include "core/maps.h"
#include "core/random.h"
#include "thinwire/core/error.h"

namespace thinwire {
namespace {

constexpr std::size_t kMinBlock = 256;
constexpr std::size_t kMaxBlock = CustomCodec::kMaxBlockLength;
constexpr std::size_t kMaxOverheadBytes = 4096;

// The library codes the first and the last kind itself. So a codec need not guard against dividing
// by a scale of zero, and cannot hide an overflow from a loss scaler.
enum class BlockKind : std::uint8_t { kZeros, kCoded, kNonFinite };

struct Entry {
  std::string name;
  std::shared_ptr<const CustomCodec> codec;
  // By count of values. With this table, planning an operation runs none of the program's code.
  std::vector<std::uint32_t> sizes;
};

struct Registry {
  // It is never destroyed, as an operation may still be running when main returns.
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::mutex mutex;
  std::deque<Entry> entries;  // Replaced entries stay, because formats may point to them.
  std::map<std::string, const Entry*> by_name;
};

class CustomFormat final : public Format {
 public:
  CustomFormat(const Entry& entry, std::size_t block) : entry_(entry), block_(block) {}

  std::string name() const override {
    return Term(entry_.name).with("block", block_, block_ != kMaxBlock).text();
  }
  std::size_t block_length() const override { return block_; }
  double nominal_bits() const override {
    return 8.0 * static_cast<double>(block_size(block_)) / static_cast<double>(block_);
  }
  bool randomized() const override { return true; }
  const CustomCodec* custom() const override { return entry_.codec.get(); }

  std::size_t encoded_size(std::size_t count) const override {
    return count / block_ * block_size(block_) + block_size(count % block_);
  }

  void encode(std::span<const float> values, Noise noise, std::byte* out) const override {
    for (std::size_t first = 0; first < values.size(); first += block_) {
      const auto block = values.subspan(first, std::min(block_, values.size() - first));
      const std::span bytes(out + encoded_size(first), block_size(block.size()));
      const BlockKind kind = kind_of(block);
      std::fill(bytes.begin(), bytes.end(), std::byte{0});
      bytes.back() = static_cast<std::byte>(kind);
      if (kind != BlockKind::kCoded) continue;
      call("encode", [&] {
        entry_.codec->encode(block, seed_of(noise, first), bytes.first(entry_.sizes[block.size()]));
      });
    }
  }

  void decode(const std::byte* in, Noise noise, std::span<float> out, Write write) const override {
    std::vector<float> addend(write == Write::kAdd ? std::min(block_, out.size()) : 0);
    for (std::size_t first = 0; first < out.size(); first += block_) {
      const auto block = out.subspan(first, std::min(block_, out.size() - first));
      const auto values = addend.empty() ? block : std::span(addend).first(block.size());
      decode_block(in + encoded_size(first), seed_of(noise, first), values);
      if (!addend.empty()) tile_math::add_scaled(block, block.data(), values.data(), 1);
    }
  }

 private:
  static BlockKind kind_of(std::span<const float> block) {
    if (!tile_math::all_finite(block)) return BlockKind::kNonFinite;
    const bool zeros = std::all_of(block.begin(), block.end(), [](float x) { return x == 0; });
    return zeros ? BlockKind::kZeros : BlockKind::kCoded;
  }

  std::size_t block_size(std::size_t count) const {
    return count == 0 ? 0 : round_up(std::size_t{entry_.sizes[count]} + 1, std::size_t{8});
  }

  std::uint64_t seed_of(Noise noise, std::size_t first) const {
    return random_word(noise.seed, (noise.first + first) / block_);
  }

  void decode_block(const std::byte* in, std::uint64_t seed, std::span<float> out) const {
    const auto kind = static_cast<BlockKind>(in[block_size(out.size()) - 1]);
    if (kind == BlockKind::kCoded) {
      call("decode", [&] { entry_.codec->decode({in, entry_.sizes[out.size()]}, seed, out); });
    } else {
      std::fill(out.begin(), out.end(),
                kind == BlockKind::kZeros ? 0 : std::numeric_limits<float>::quiet_NaN());
    }
  }

  // Gives every failure one type, so that none is mistaken for a bad argument or a lost peer.
  template <class Method>
  void call(std::string_view what, Method method) const {
    try {
      method();
    } catch (const CodecError&) {
      throw;
    } catch (const std::exception& error) {
      throw CodecError(cat("the codec '", entry_.name, "' failed to ", what, ": ", error.what()));
    }
  }

  const Entry& entry_;
  std::size_t block_;
};

}  // namespace

void add_custom_codec(const std::string& name, std::shared_ptr<const CustomCodec> codec) {
  std::vector<std::uint32_t> sizes(kMaxBlock + 1);
  for (std::size_t count = 1; count <= kMaxBlock; ++count) {
    const std::size_t size = codec->encoded_size(count);
    if (size > kMaxOverheadBytes + 8 * count) {
      throw std::invalid_argument(cat("encoded_size(", count, ") is ", size, ", and the limit is ",
                                      kMaxOverheadBytes, " bytes plus 8 for each value"));
    }
    sizes[count] = size;
  }
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  registry.entries.push_back({name, std::move(codec), std::move(sizes)});
  registry.by_name[name] = &registry.entries.back();
}

std::vector<std::string> custom_codec_names() {
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  return keys_of(registry.by_name);
}

FormatPtr make_custom(std::string_view term) {
  Registry& registry = Registry::instance();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.by_name.find(std::string(Options::name_in(term)));
  if (found == registry.by_name.end()) return nullptr;
  const auto block = Options(term, {"block"}).power_of_two("block", kMinBlock, kMaxBlock);
  return std::make_shared<CustomFormat>(*found->second, block.value_or(kMaxBlock));
}

}  // namespace thinwire
