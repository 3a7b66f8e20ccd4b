#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire {

static_assert(std::endian::native == std::endian::little, "every format is little-endian");

// Marks what kernels call too. They may call any `constexpr` function.
#ifdef __CUDACC__
#define THINWIRE_SHARED __host__ __device__
#else
#define THINWIRE_SHARED
#endif

template <class T>
THINWIRE_SHARED T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
THINWIRE_SHARED void store(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

constexpr std::size_t ceil_div(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return ceil_div(value, unit) * unit;
}

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}
inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class ByteWriter {
 public:
  ByteWriter() { bytes_.reserve(128); }

  template <class T>
  requires std::is_trivially_copyable_v<T> ByteWriter& put(const T& value) {
    return put_bytes(std::as_bytes(std::span(&value, 1)));
  }
  ByteWriter& put_bytes(std::span<const std::byte> bytes) {
    const std::size_t used = bytes_.size();
    bytes_.resize(used + bytes.size());
    if (!bytes.empty()) std::memcpy(bytes_.data() + used, bytes.data(), bytes.size());
    return *this;
  }
  /// A 32-bit length, then the bytes.
  ByteWriter& put_text(std::string_view text) {
    return put(static_cast<std::uint32_t>(text.size())).put_bytes(bytes_of(text));
  }

  const std::vector<std::byte>& bytes() const { return bytes_; }
  std::vector<std::byte> take() { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

/// Reads bytes from outside. Running past their end is a `DecodeError` that names `what` they are.
class ByteReader {
 public:
  ByteReader(std::span<const std::byte> bytes, std::string_view what) : rest_(bytes), what_(what) {}

  template <class T>
  T get() {
    return load<T>(get_bytes(sizeof(T)).data());
  }
  std::span<const std::byte> get_bytes(std::size_t size) {
    if (size > rest_.size()) fail("it is cut short");
    const auto bytes = rest_.first(size);
    rest_ = rest_.subspan(size);
    return bytes;
  }
  std::string_view get_text() { return text_of(get_bytes(get<std::uint32_t>())); }
  std::span<const std::byte> rest() const { return rest_; }

  /// Checks the magic letters and version byte with which every stored format begins.
  void expect_format(std::string_view magic, std::uint8_t version) {
    if (text_of(get_bytes(magic.size())) != magic) fail(cat("it does not start with ", magic));
    if (const int found = get<std::uint8_t>(); found != version) {
      fail(cat("it has format version ", found, ", and this Thinwire reads version ", +version));
    }
  }

  [[noreturn]] void fail(std::string_view why) const {
    throw DecodeError(cat("invalid ", what_, ": ", why));
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view what_;
};

}  // namespace thinwire
