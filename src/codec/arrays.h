#pragma once

// The step on whole tensors, wherever they lie. Each call returns once its work is done.

#include <memory>
#include <vector>

#include "thinwire/core/tensor.h"

namespace thinwire {

/// A plain array that the library owns. Copies share it.
class Array {
 public:
  /// Zeros. On a device, work on it goes on the stream of `place`.
  Array(DType dtype, const Shape& shape, Place place);

  const TensorView& view() const { return view_; }
  /// For one on the host that is about to be filled, and then read at random.
  void ask_for_huge_pages() const;

 private:
  std::shared_ptr<std::byte> bytes_;
  TensorView view_;
};

struct Summand {
  TensorView x;
  double weight = 1;
};

/// All have one count and one device. Integers have one dtype and weight 1. Also, `out` may be
/// among the terms. It runs on the stream of `out`.
void weighted_sum(const TensorView& out, const std::vector<Summand>& terms);

/// Between any places and strides, and between floating-point dtypes.
void copy_values(const TensorView& to, const TensorView& from);

/// `sum += more`, for short plain arrays on the host.
void add_values(DType dtype, std::byte* sum, const std::byte* more, std::size_t count);

/// The dtype in which sums of these values are kept: fp32 for those of 16 bits.
DType wide(DType dtype);

/// Whether every value, times `factor`, is finite in fp32.
bool all_finite(const TensorView& x, double factor = 1);

}  // namespace thinwire
