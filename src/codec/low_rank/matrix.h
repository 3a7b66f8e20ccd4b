#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include "core/aligned.h"
#include "thinwire/core/tensor.h"

namespace thinwire::low_rank {

/// Someone else's rows of floats, `stride` values apart.
template <class T>
struct Rows {
  T* operator[](std::size_t row) const { return data + row * stride; }
  /// The part that has this place as its corner.
  Rows from(std::size_t row, std::size_t column) const { return {(*this)[row] + column, stride}; }
  template <std::same_as<const T> Const>
  operator Rows<Const>() const {  // NOLINT(google-explicit-constructor)
    return {data, stride};
  }

  T* data = nullptr;
  std::size_t stride = 0;
};

/// A factor. It starts as zeros, and so does the padding that ends each row.
class Matrix {
 public:
  /// Rows are padded to a multiple of this, so that narrow ones need no scalar code.
  static constexpr std::size_t kPadding = 8;

  Matrix(std::size_t rows, std::size_t columns);

  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_; }
  Rows<float> all() { return {values_.data(), stride_}; }
  Rows<const float> all() const { return {values_.data(), stride_}; }
  std::span<float> row(std::size_t number) { return {all()[number], columns_}; }
  std::span<const float> row(std::size_t number) const { return {all()[number], columns_}; }
  std::span<const float> padded() const { return values_; }
  TensorView view();

  /// With rows of zeros added to make their number a multiple of `unit`.
  Matrix transposed(std::size_t unit) const;

 private:
  std::size_t rows_;
  std::size_t columns_;
  std::size_t stride_;
  AlignedVector<float> values_;
};

/// A wide matrix, cut into panels of a few columns that lie one after the other, each row by row.
/// Zeros fill the last one.
class Panels {
 public:
  Panels() = default;
  Panels(std::size_t rows, std::size_t columns, std::size_t width);
  Panels(const Matrix& matrix, std::size_t width);

  /// The one that begins with this column.
  float* at(std::size_t column) { return values_.data() + column * rows_; }
  const float* at(std::size_t column) const { return values_.data() + column * rows_; }
  std::span<const float> padded() const { return values_; }
  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_; }
  /// Some whole panels' columns, to the same place in a matrix.
  void copy_to(Matrix& matrix, std::size_t first, std::size_t count) const;

 private:
  template <class Visit>
  void for_each_run(std::size_t first, std::size_t end, Visit visit) const;

  std::size_t rows_ = 0;
  std::size_t columns_ = 0;
  std::size_t width_ = 1;
  AlignedVector<float> values_;
};

bool is_finite(const Matrix& matrix);

/// Makes the rows orthonormal, first to last. One that depends on those before it becomes zero.
/// If any value is not finite, all become NaN.
void orthonormalize(Matrix& vectors);
/// The same for finite rows, fewer than they are long, but it draws dependent ones afresh.
void orthonormalize(Matrix& vectors, std::uint64_t seed);

}  // namespace thinwire::low_rank
