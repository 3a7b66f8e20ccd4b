#pragma once

#include <memory>
#include <vector>

#include "codec/step.h"

namespace thinwire {

/// What error feedback has yet to send of one tensor, in the form in which it is kept.
class Residual {
 public:
  /// The block length of the 8-bit form. Ranges that are written apart begin on a multiple of it.
  static constexpr std::size_t kBlock = 256;

  static std::size_t size_of(std::size_t count, int bits);

  /// Zeros. `bits` is 32 or 8.
  Residual(std::size_t count, int bits)
      : count_(count), bits_(bits), bytes_(size_of(count, bits)) {}

  std::size_t count() const { return count_; }
  int bits() const { return bits_; }
  std::span<std::byte> bytes() { return bytes_; }
  /// Of the 32-bit form.
  float* floats() { return reinterpret_cast<float*>(bytes_.data()); }
  Operand operand() const;
  bool is_finite() const;
  /// A copy in 32 bits.
  std::shared_ptr<Residual> widened() const;

 private:
  std::size_t count_;
  int bits_;
  std::vector<std::byte> bytes_;
};

/// Carries a range of a residual over to its successor, for values that a call did not encode.
void carry_over(const Feedback& feedback, std::size_t first, std::size_t count);

}  // namespace thinwire
