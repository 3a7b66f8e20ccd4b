#pragma once

// Storage for PowerSGD's factors, and their orthonormalization.

#include <concepts>
#include <cstddef>
#include <span>

#include "core/aligned.h"
#include "thinwire/core/tensor.h"

namespace thinwire::low_rank {

/// A non-owning view of a row-major matrix whose rows are `stride` values apart.
template <class T>
struct MatrixView {
  T* operator[](std::size_t row) const { return data + row * stride; }
  /// The submatrix whose top left corner is at this row and column.
  MatrixView from(std::size_t row, std::size_t column) const {
    return {(*this)[row] + column, stride};
  }
  template <std::same_as<const T> Const>
  operator MatrixView<Const>() const {  // NOLINT(google-explicit-constructor)
    return {data, stride};
  }

  T* data = nullptr;
  std::size_t stride = 0;
};

/// A row-major fp32 matrix that holds a factor. Its values and the padding of each row start as
/// zeros.
class Matrix {
 public:
  /// Rows are padded to a multiple of this many values, so that short rows need no scalar code.
  static constexpr std::size_t kPadding = 8;

  Matrix(std::size_t rows, std::size_t columns);

  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_; }
  MatrixView<float> all() { return {values_.data(), stride_}; }
  MatrixView<const float> all() const { return {values_.data(), stride_}; }
  std::span<float> row(std::size_t index) { return {all()[index], columns_}; }
  std::span<const float> row(std::size_t index) const { return {all()[index], columns_}; }
  std::span<const float> padded() const { return values_; }
  TensorView view();

  /// Returns the transpose, padded with rows of zeros to a multiple of `multiple` rows.
  Matrix transposed(std::size_t multiple) const;

 private:
  std::size_t rows_;
  std::size_t columns_;
  std::size_t stride_;
  AlignedVector<float> values_;
};

/// A wide matrix, packed as in a BLAS: cut into panels of `width` columns that are stored one after
/// another, each in row-major order. The last panel is padded with zeros.
class Panels {
 public:
  Panels() = default;
  Panels(std::size_t rows, std::size_t columns, std::size_t width);
  Panels(const Matrix& matrix, std::size_t width);

  /// The panel that begins at this column.
  float* at(std::size_t column) { return values_.data() + column * rows_; }
  const float* at(std::size_t column) const { return values_.data() + column * rows_; }
  std::span<const float> padded() const { return values_; }
  std::size_t rows() const { return rows_; }
  std::size_t columns() const { return columns_; }
  /// Copies `count` columns to the same position in `matrix`. `first` must be the start of a panel.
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

/// Orthonormalizes the rows, from first to last. A row that depends on the earlier rows becomes
/// zero. If any value is non-finite, all values become NaN.
void orthonormalize(Matrix& vectors);
/// Orthonormalizes the rows, but replaces each dependent row by a random one drawn from `seed`. The
/// values must be finite, and there must be fewer rows than columns.
void orthonormalize(Matrix& vectors, std::uint64_t seed);

}  // namespace thinwire::low_rank
