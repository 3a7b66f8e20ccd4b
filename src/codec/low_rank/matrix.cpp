#include "codec/low_rank/matrix.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "codec/low_rank/products.h"
#include "codec/scalar.h"
#include "codec/tile_math.h"
#include "core/bytes.h"
#include "core/random.h"

namespace thinwire::low_rank {
namespace {

// Returns a sum of four uniform numbers. It serves as well as a normal number here, and needs no
// logarithm, whose last bit differs between systems.
double approximately_normal(std::uint64_t word) {
  double sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::int16_t>(word >> shift);
  return sum + 2;
}

// An orthonormal basis, built by modified Gram-Schmidt in fp64, where squares of floats neither
// overflow nor underflow. The method loses orthogonality in proportion to the cancellation. The 29
// extra bits of fp64 cover all the cancellation that `add` accepts.
class Basis {
 public:
  Basis(std::size_t vectors, std::size_t length)
      : length_(round_up(length, kDotLanes)), values_(vectors * length_) {}

  // Where the caller writes the next vector.
  std::span<double> candidate() { return vector(size_); }

  // Orthonormalizes the candidate and adds it. Returns false if it depends on the earlier vectors.
  bool add() {
    const std::span<double> next = candidate();
    const double norm = std::sqrt(dot(next, next));
    for (std::size_t earlier = 0; earlier < size_; ++earlier) {
      subtract_scaled(next, vector(earlier), dot(next, vector(earlier)));
    }
    const double remaining = std::sqrt(dot(next, next));
    if (!is_independent(norm, remaining)) return false;
    const double gain = 1 / remaining;
    for (double& value : next) value *= gain;
    ++size_;
    return true;
  }

 private:
  std::span<double> vector(std::size_t index) {
    return std::span(values_).subspan(index * length_, length_);
  }

  std::size_t length_;
  std::size_t size_ = 0;
  AlignedVector<double> values_;
};

void orthonormalize_finite(Matrix& vectors, std::optional<std::uint64_t> seed) {
  Basis basis(vectors.rows(), vectors.columns());
  std::uint64_t draws = 0;
  for (std::size_t index = 0; index < vectors.rows(); ++index) {
    const std::span<float> row = vectors.row(index);
    const std::span<double> candidate = basis.candidate().first(row.size());
    std::ranges::copy(row, candidate.begin());
    while (!basis.add()) {
      for (double& value : candidate)
        value = seed ? approximately_normal(random_word(*seed, draws++)) : 0;
      if (!seed) break;
    }
    std::ranges::copy(candidate, row.begin());
  }
}

}  // namespace

Matrix::Matrix(std::size_t rows, std::size_t columns)
    : rows_(rows),
      columns_(columns),
      stride_(round_up(columns, kPadding)),
      values_(rows * stride_) {}

TensorView Matrix::view() {
  const auto as_length = [](std::size_t size) { return static_cast<std::int64_t>(size); };
  return {values_.data(),
          DType::kFloat32,
          {as_length(rows_), as_length(columns_)},
          {as_length(stride_), 1}};
}

Matrix Matrix::transposed(std::size_t multiple) const {
  Matrix result(round_up(columns_, multiple), rows_);
  transpose(all(), rows_, columns_, result.all());
  return result;
}

Panels::Panels(std::size_t rows, std::size_t columns, std::size_t width)
    : rows_(rows), columns_(columns), width_(width), values_(rows * round_up(columns, width)) {}

// Calls `visit(row, column, offset in the panels, length)` for each row of each panel in a range of
// columns.
template <class Visit>
void Panels::for_each_run(std::size_t first, std::size_t end, Visit visit) const {
  for (std::size_t left = first; left < end; left += width_) {
    const std::size_t length = std::min(width_, end - left);
    for (std::size_t row = 0; row < rows_; ++row)
      visit(row, left, left * rows_ + row * width_, length);
  }
}

Panels::Panels(const Matrix& matrix, std::size_t width)
    : Panels(matrix.rows(), matrix.columns(), width) {
  for_each_run(0, columns_, [&](auto row, auto left, auto at, auto length) {
    std::copy_n(matrix.all()[row] + left, length, &values_[at]);
  });
}

void Panels::copy_to(Matrix& matrix, std::size_t first, std::size_t count) const {
  for_each_run(first, first + count, [&](auto row, auto left, auto at, auto length) {
    std::copy_n(&values_[at], length, matrix.all()[row] + left);
  });
}

bool is_finite(const Matrix& matrix) { return tile_math::all_finite(matrix.padded()); }

void orthonormalize(Matrix& vectors) {
  if (is_finite(vectors)) return orthonormalize_finite(vectors, std::nullopt);
  for (std::size_t k = 0; k < vectors.rows(); ++k) std::ranges::fill(vectors.row(k), kNaN);
}

void orthonormalize(Matrix& vectors, std::uint64_t seed) { orthonormalize_finite(vectors, seed); }

}  // namespace thinwire::low_rank
