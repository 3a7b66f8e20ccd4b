#pragma once

// Helpers for reading and writing little-endian binary data.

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

// Marks a function that CUDA kernels also call. A `constexpr` function needs no mark.
#ifdef __CUDACC__
#define THINWIRE_SHARED __host__ __device__
#else
#define THINWIRE_SHARED
#endif

/// Reads a value from an address of any alignment.
template <class T>
THINWIRE_SHARED T load(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// Writes a value to an address of any alignment.
template <class T>
THINWIRE_SHARED void store(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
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

/// Appends values to a growing buffer, each as its bytes in memory.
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
  /// Appends a 32-bit length, then the characters.
  ByteWriter& put_text(std::string_view text) {
    return put(static_cast<std::uint32_t>(text.size())).put_bytes(bytes_of(text));
  }

  const std::vector<std::byte>& bytes() const { return bytes_; }
  std::vector<std::byte> take() { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

/// Reads untrusted bytes, which must outlive the reader. Reading past the end throws `DecodeError`.
class ByteReader {
 public:
  /// `what` names the data in error messages, as in "invalid <what>: it is cut short".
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
  /// The bytes that have not been read yet.
  std::span<const std::byte> rest() const { return rest_; }

  /// Checks the magic string and version byte with which every stored format begins.
  void expect_format(std::string_view magic, std::uint8_t version) {
    if (text_of(get_bytes(magic.size())) != magic) fail(cat("it does not start with ", magic));
    if (const int found = get<std::uint8_t>(); found != version) {
      fail(cat("it has format version ", found, ", and this Thinwire reads version ", +version));
    }
  }

  /// Throws a `DecodeError` with the given reason.
  [[noreturn]] void fail(std::string_view reason) const {
    throw DecodeError(cat("invalid ", what_, ": ", reason));
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view what_;
};

}  // namespace thinwire
