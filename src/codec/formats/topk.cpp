// The topk format, which joins the selection of topk.h to the layout of topk_layout.h.

#include "codec/formats/blocks.h"
#include "codec/formats/formats.h"
#include "codec/formats/topk_layout.h"
#include "codec/options.h"

namespace thinwire {
namespace {

using topk::Layout;
using topk::Scheme;

class TopKFormat final : public BlockFormat {
 public:
  explicit TopKFormat(const Scheme& scheme) : BlockFormat(scheme.block), scheme_(scheme) {}

  std::string name() const override {
    return Term("topk")
        .with("fraction", scheme_.fraction, scheme_.fraction != Scheme().fraction)
        .with("block", scheme_.block, scheme_.block != Scheme().block)
        .with("bits", scheme_.bits, scheme_.bits != Scheme().bits)
        .text();
  }
  double nominal_bits() const override {
    return static_cast<double>(8 * block_bytes(scheme_.block)) / static_cast<double>(scheme_.block);
  }
  bool describe(gpu::Scheme& scheme) const override {
    scheme = {.family = gpu::Family::kTopK,
              .bits = static_cast<std::uint8_t>(scheme_.bits),
              .threshold = scheme_.fraction};
    return true;
  }

 private:
  std::size_t block_bytes(std::size_t count) const override {
    return round_up(Layout(scheme_, count).end, 32) / 8;
  }

  void encode_block(std::span<const float> values, std::byte* out) const override {
    const std::size_t k = Layout(scheme_, values.size()).k;
    std::uint16_t indices[topk::kMaxBlockLength];
    float kept[topk::kMaxBlockLength];
    topk::best().select(values, k, indices);
    for (std::size_t j = 0; j < k; ++j) kept[j] = values[indices[j]];
    topk::write_block(scheme_, values.size(), indices, kept, out);
  }

  void decode_block(const std::byte* in, std::span<float> out, Write write) const override {
    if (write != Write::kAdd) std::fill(out.begin(), out.end(), 0);
    topk::read_block(scheme_, in, out, write);
  }

  Scheme scheme_;
};

}  // namespace

FormatPtr make_topk(const Options& options) {
  const auto is_fraction = [](float fraction) { return fraction > 0 && fraction <= 1; };
  const Scheme defaults;
  return std::make_shared<TopKFormat>(Scheme{
      options.number("fraction", "above 0 and at most 1", is_fraction).value_or(defaults.fraction),
      options.power_of_two("block", 64, topk::kMaxBlockLength).value_or(defaults.block),
      options.power_of_two("bits", 2, 32).value_or(defaults.bits),
  });
}

}  // namespace thinwire
