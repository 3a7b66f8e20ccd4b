#include "thinwire/core/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "core/require.h"
#include "core/text.h"

namespace thinwire {
namespace {

template <std::size_t kItemBytes>
void copy_items(std::byte* to, std::ptrdiff_t to_step, const std::byte* from,
                std::ptrdiff_t from_step, std::ptrdiff_t count) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step, from + i * from_step, kItemBytes);
  }
}

void copy_items(std::ptrdiff_t item_bytes, std::byte* to, std::ptrdiff_t to_step,
                const std::byte* from, std::ptrdiff_t from_step, std::ptrdiff_t count) {
  switch (item_bytes) {
    case 1:
      return copy_items<1>(to, to_step, from, from_step, count);
    case 2:
      return copy_items<2>(to, to_step, from, from_step, count);
    case 4:
      return copy_items<4>(to, to_step, from, from_step, count);
    default:
      return copy_items<8>(to, to_step, from, from_step, count);
  }
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t dim = shape.size(); dim-- > 1;) {
    strides[dim - 1] = strides[dim] * shape[dim];
  }
  return strides;
}

}  // namespace

std::size_t count_of(const Shape& shape) {
  if (shape.size() > kMaxAxes) {
    throw std::invalid_argument(cat("a tensor has at most ", kMaxAxes, " dimensions"));
  }
  // A dimension of length 0 does not lift the limit: the other lengths' product must fit a stride.
  std::size_t product = 1;
  for (const std::int64_t length : shape) {
    if (length < 0 || static_cast<std::size_t>(length) > kMaxValues / product) {
      throw std::invalid_argument(cat("the shape [", join(shape), "] is negative or too large"));
    }
    product *= std::max<std::size_t>(length, 1);
  }
  return std::ranges::find(shape, 0) == shape.end() ? product : 0;
}

std::string describe(DType dtype, const Shape& shape) {
  return cat(dtype_name(dtype), "[", join(shape), "]");
}

TensorView::TensorView(void* data, DType dtype, Shape shape, Shape strides)
    : data_(static_cast<std::byte*>(data)),
      dtype_(dtype),
      shape_(std::move(shape)),
      count_(count_of(shape_)) {
  require(data != nullptr || count_ == 0, "the tensor has no memory");
  require(strides.empty() || strides.size() == shape_.size(),
          "a tensor needs one stride for each dimension");
  strides_ = row_major_strides(shape_);
  if (count_ == 0) return;
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (shape_[dim] == 1 || strides[dim] == strides_[dim]) continue;
    strides_[dim] = strides[dim];
    contiguous_ = false;
  }
  if (reinterpret_cast<std::uintptr_t>(data) % item_size(dtype) != 0) contiguous_ = false;
}

TensorView::TensorView(const void* data, DType dtype, Shape shape, Shape strides)
    : TensorView(const_cast<void*>(data), dtype, std::move(shape), std::move(strides)) {
  read_only_ = true;
}

// Splits the range into runs along the last dimension. For each run, calls copy(address, stride in
// bytes, values before this run, values in this run).
template <class Copy>
void TensorView::for_each_run(std::size_t first, std::size_t count, Copy copy) const {
  const auto item_bytes = static_cast<std::ptrdiff_t>(item_size(dtype_));
  const std::int64_t row_length = shape_.empty() ? 1 : shape_.back();
  const std::int64_t step = shape_.empty() ? item_bytes : strides_.back() * item_bytes;
  const auto total = static_cast<std::int64_t>(count);
  for (std::int64_t copied = 0; copied < total;) {
    const std::int64_t index = static_cast<std::int64_t>(first) + copied;
    std::int64_t offset = 0;
    std::int64_t rest = index;
    for (std::size_t dim = shape_.size(); dim-- > 0; rest /= shape_[dim]) {
      offset += rest % shape_[dim] * strides_[dim];
    }
    const std::int64_t run = std::min(row_length - index % row_length, total - copied);
    copy(data_ + offset * item_bytes, step, copied, run);
    copied += run;
  }
}

void TensorView::read(std::size_t first, std::size_t count, std::byte* packed) const {
  const auto item_bytes = static_cast<std::ptrdiff_t>(item_size(dtype_));
  for_each_run(first, count, [&](const std::byte* at, auto step, auto copied, auto run) {
    copy_items(item_bytes, packed + copied * item_bytes, item_bytes, at, step, run);
  });
}

void TensorView::write(std::size_t first, std::size_t count, const std::byte* packed) const {
  const auto item_bytes = static_cast<std::ptrdiff_t>(item_size(dtype_));
  for_each_run(first, count, [&](std::byte* at, auto step, auto copied, auto run) {
    copy_items(item_bytes, at, step, packed + copied * item_bytes, item_bytes, run);
  });
}

std::pair<std::intptr_t, std::intptr_t> TensorView::extent() const {
  const auto item_bytes = static_cast<std::intptr_t>(item_size(dtype_));
  const auto start = reinterpret_cast<std::intptr_t>(data_);
  if (count_ == 0) return {start, start};
  std::pair range{start, start + item_bytes};
  for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
    const std::intptr_t max_offset = (shape_[dim] - 1) * strides_[dim] * item_bytes;
    (max_offset < 0 ? range.first : range.second) += max_offset;
  }
  return range;
}

TensorView TensorView::rows(std::size_t first, std::size_t count) const {
  if (shape_.empty() || first + count > static_cast<std::size_t>(shape_[0]))
    throw std::invalid_argument("the tensor has no such rows");
  Shape shape = shape_;
  shape[0] = static_cast<std::int64_t>(count);
  const auto skipped = static_cast<std::int64_t>(count_ == 0 ? 0 : first * item_size(dtype_));
  TensorView view(data_ + skipped * strides_[0], dtype_, std::move(shape), strides_);
  view.read_only_ = read_only_;
  return view.at(place_);
}

bool TensorView::overlaps(const TensorView& other) const {
  if (count_ == 0 || other.count_ == 0) return false;
  const auto [begin, end] = extent();
  const auto [other_begin, other_end] = other.extent();
  return begin < other_end && other_begin < end;
}

bool TensorView::aliases(const TensorView& other) const {
  return data_ == other.data_ && dtype_ == other.dtype_ && shape_ == other.shape_ &&
         strides_ == other.strides_;
}

void TensorView::check_writable() const {
  require(!read_only_, "the output tensor is read-only: pass a writable one as out");
  if (contiguous_) return;
  // No two values share an address if each stride exceeds the largest offset that the dimensions
  // with smaller strides can reach.
  std::vector<std::pair<std::int64_t, std::int64_t>> dims;
  for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
    if (shape_[dim] > 1) dims.emplace_back(std::abs(strides_[dim]), shape_[dim]);
  }
  std::ranges::sort(dims);
  std::int64_t max_offset = 0;
  for (const auto& [stride, length] : dims) {
    require(stride > max_offset,
            "the output tensor repeats its values in memory, as an expanded view does: "
            "pass an ordinary one as out");
    max_offset += stride * (length - 1);
  }
}

}  // namespace thinwire
