#pragma once

// Non-owning views of tensors, through which all data enters and leaves the library.

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "thinwire/core/dtype.h"

namespace thinwire {

/// The length of each dimension of a tensor. The same type holds strides.
using Shape = std::vector<std::int64_t>;

/// The largest number of dimensions that a tensor may have.
inline constexpr std::size_t kMaxAxes = 32;
/// The largest number of values that a tensor may have.
inline constexpr std::size_t kMaxValues = std::size_t{1} << 48;

/// Returns the number of values in a tensor of this shape.
/// @throws std::invalid_argument if a length is negative, or the shape exceeds the limits above.
std::size_t count_of(const Shape& shape);
/// Returns a description for error messages, such as "float32[3, 4]".
std::string describe(DType dtype, const Shape& shape);

/// Where a tensor's memory is. The default is the host.
struct Place {
  int device = -1;  ///< The index of a CUDA device, or -1 for the host.
  /// The `cudaStream_t` on which the tensor's values become ready, and on which they are used next.
  void* stream = nullptr;

  /// Returns whether the memory is on the host.
  bool on_host() const { return device < 0; }
};

/// A view of the caller's memory as a tensor. The view does not own the memory. Values are indexed
/// in row-major order.
class TensorView {
 public:
  /// Creates a writable view of host memory. For memory on a device, call `at` on the result.
  /// @param data The address of the first value. May be null if the tensor is empty.
  /// @param dtype The type of the values.
  /// @param shape The length of each dimension.
  /// @param strides The stride of each dimension, in values and not bytes. Empty means row-major.
  /// @throws std::invalid_argument if the shape is invalid, the number of strides is wrong, or
  ///   `data` is null for a tensor that has values.
  TensorView(void* data, DType dtype, Shape shape, Shape strides = {});
  /// Creates a read-only view, which can only be an input. Otherwise as the constructor above.
  TensorView(const void* data, DType dtype, Shape shape, Shape strides = {});

  /// Creates a one-dimensional view of a vector, array or span of numbers. The view is read-only if
  /// the numbers are `const`.
  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> &&
      std::is_arithmetic_v<std::ranges::range_value_t<Range>>
      TensorView(Range&& values)  // NOLINT(google-explicit-constructor, bugprone-forwarding-*)
      : TensorView(std::ranges::data(values), dtype_of<std::ranges::range_value_t<Range>>(),
                   {std::ranges::ssize(values)}) {}

  /// Returns the same view, marked as memory that is at `place`. Nothing is copied.
  TensorView at(Place place) const {
    TensorView view = *this;
    view.place_ = place;
    return view;
  }

  /// Returns a view of `count` entries of the first dimension, starting at entry `first`.
  /// @throws std::invalid_argument if the tensor is a scalar or the range is out of bounds.
  TensorView rows(std::size_t first, std::size_t count) const;

  Place place() const { return place_; }
  std::byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  /// Returns the strides, in values and not bytes.
  const Shape& strides() const { return strides_; }
  /// Returns the number of values.
  std::size_t count() const { return count_; }
  /// Returns the size of the values in bytes, not counting gaps between them.
  std::size_t size_bytes() const { return count_ * item_size(dtype_); }
  /// Returns whether the view is row-major and aligned, so that `data()` is a plain array.
  bool contiguous() const { return contiguous_; }

  /// Copies `count` values, starting at index `first`, to the array `packed`. Host memory only.
  void read(std::size_t first, std::size_t count, std::byte* packed) const;
  /// Copies `count` values from the array `packed`, starting at index `first`. Host memory only.
  void write(std::size_t first, std::size_t count, const std::byte* packed) const;

  /// Returns the lowest address that the view covers, and the address just past the highest.
  std::pair<std::intptr_t, std::intptr_t> extent() const;
  /// Returns whether the two views' address ranges intersect. Interleaved views count as
  /// overlapping.
  bool overlaps(const TensorView& other) const;
  /// Returns whether both views have the same address, dtype, shape and strides.
  bool aliases(const TensorView& other) const;
  /// Checks that the view can be an output.
  /// @throws std::invalid_argument if the view is read-only, or if its strides may put several
  ///   values at one address, as an expanded view's do.
  void check_writable() const;

 private:
  template <class Copy>
  void for_each_run(std::size_t first, std::size_t count, Copy copy) const;

  std::byte* data_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
  std::size_t count_;
  Place place_;
  bool contiguous_ = true;
  bool read_only_ = false;
};

}  // namespace thinwire
