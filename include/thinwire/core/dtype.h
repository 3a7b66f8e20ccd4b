#pragma once

// The element types of tensors.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace thinwire {

/// A tensor's element type. The numeric values are stored in encoded tensors, so they are fixed.
enum class DType : std::uint8_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kBFloat16 = 2,
  kFloat64 = 3,
  kInt8 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kUInt8 = 8,
  kUInt16 = 9,
  kUInt32 = 10,
  kUInt64 = 11,
  kBool = 12,
};
inline constexpr std::size_t kDTypeCount = 13;  ///< The number of `DType` values.

/// Returns the size of one value in bytes.
std::size_t item_size(DType dtype);
/// Returns the name that NumPy and PyTorch use, such as "bfloat16".
std::string_view dtype_name(DType dtype);
/// Returns whether `dtype` is one of the four floating-point types.
constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat64; }

/// Returns the dtype of the C++ type `T`.
template <class T>
requires std::is_arithmetic_v<T> &&(sizeof(T) <= 8) constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  } else {
    const DType narrowest = std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8;
    const int doublings = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
    return static_cast<DType>(static_cast<int>(narrowest) + doublings);
  }
}

}  // namespace thinwire
