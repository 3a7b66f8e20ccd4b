// The formats that match how a tensor's dtype lies in memory.

#include "codec/formats/formats.h"
#include "codec/scalar.h"
#include "codec/tile_math.h"
#include "core/bytes.h"

namespace thinwire {
namespace {

// Stores each value as a `T`, which is float or double.
template <class T>
class PlainFormat final : public Format {
 public:
  std::string name() const override { return std::string(dtype_name(dtype_of<T>())); }
  std::size_t block_length() const override { return 1; }
  double nominal_bits() const override { return 8 * sizeof(T); }
  std::size_t encoded_size(std::size_t count) const override { return count * sizeof(T); }

  bool describe(gpu::Scheme& scheme) const override {
    scheme.family = gpu::Family::kFloat32;
    return std::is_same_v<T, float>;
  }

  void encode(std::span<const float> values, Noise /*noise*/, std::byte* out) const override {
    if constexpr (std::is_same_v<T, float>) {
      tile_math::copy(out, std::as_bytes(values).data(), values.size_bytes());
    } else {
      for (std::size_t i = 0; i < values.size(); ++i) store<T>(out + i * sizeof(T), values[i]);
    }
  }

  void decode(const std::byte* in, Noise /*noise*/, std::span<float> out,
              Write write) const override {
    if constexpr (std::is_same_v<T, float>) {
      if (write == Write::kAdd) return tile_math::add(out, in);
      tile_math::copy(std::as_writable_bytes(out).data(), in, out.size_bytes());
    } else {
      for (std::size_t i = 0; i < out.size(); ++i) {
        put(write, static_cast<float>(load<T>(in + i * sizeof(T))), out[i]);
      }
    }
  }
};

}  // namespace

const Format& storage_format(DType dtype) {
  // The formats are in the order of `DType`. They are never destroyed, because an operation may
  // still be running when main returns.
  static const auto* const formats =
      new FormatPtr[4]{std::make_shared<PlainFormat<float>>(), make_fp16(/*clamp=*/false),
                       make_bf16(), std::make_shared<PlainFormat<double>>()};
  return *formats[static_cast<int>(dtype)];
}

}  // namespace thinwire
