#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "thinwire/core/dtype.h"

namespace thinwire {

using Shape = std::vector<std::int64_t>;

inline constexpr std::size_t kMaxAxes = 32;
inline constexpr std::size_t kMaxValues = std::size_t{1} << 48;

/// The number of values. Throws `std::invalid_argument` for a shape beyond the limits above.
std::size_t count_of(const Shape& shape);
/// For messages, such as "float32[3, 4]".
std::string describe(DType dtype, const Shape& shape);

/// Where a tensor is: by default, on the host.
struct Place {
  int device = -1;  ///< The number of a CUDA device.
  /// The `cudaStream_t` on which its values are ready, and on which they are used next.
  void* stream = nullptr;

  bool on_host() const { return device < 0; }
};

/// Someone else's memory, seen as a tensor. Values are numbered in row-major order.
class TensorView {
 public:
  /// `strides` count values, not bytes, and default to row-major.
  TensorView(void* data, DType dtype, Shape shape, Shape strides = {});
  /// A view that can only be an input.
  TensorView(const void* data, DType dtype, Shape shape, Shape strides = {});

  /// A vector, array or span of numbers, as one axis.
  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> &&
      std::is_arithmetic_v<std::ranges::range_value_t<Range>>
      TensorView(Range&& values)  // NOLINT(google-explicit-constructor, bugprone-forwarding-*)
      : TensorView(std::ranges::data(values), dtype_of<std::ranges::range_value_t<Range>>(),
                   {std::ranges::ssize(values)}) {}

  /// The same view, of memory that lies there.
  TensorView at(Place place) const {
    TensorView view = *this;
    view.place_ = place;
    return view;
  }

  /// So many entries of the first axis, from number `first` on.
  TensorView rows(std::size_t first, std::size_t count) const;

  Place place() const { return place_; }
  std::byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  std::size_t count() const { return count_; }
  std::size_t size_bytes() const { return count_ * item_size(dtype_); }
  /// Row-major and aligned, so that `data()` is a plain array.
  bool contiguous() const { return contiguous_; }

  /// Copy `count` values, from number `first` on, to or from packed memory. On the host only.
  void read(std::size_t first, std::size_t count, std::byte* packed) const;
  void write(std::size_t first, std::size_t count, const std::byte* packed) const;

  /// The address of its first byte, and that after its last.
  std::pair<std::intptr_t, std::intptr_t> extent() const;
  /// Whether the two address ranges meet. Interleaved views count as meeting.
  bool overlaps(const TensorView& other) const;
  /// Whether each value of one is the same-numbered value of the other.
  bool aliases(const TensorView& other) const;
  /// Throws `std::invalid_argument` if the view is read-only or repeats its values.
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
