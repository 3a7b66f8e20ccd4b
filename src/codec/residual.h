#pragma once

#include <memory>

#include "codec/step.h"

namespace thinwire {

/// What error feedback has yet to send of one tensor, in the form in which it is kept.
class Residual {
 public:
  /// The block length of the 8-bit form. Ranges that are written apart begin on a multiple of it.
  static constexpr std::size_t kBlock = 256;

  static std::size_t size_of(std::size_t count, int bits);

  /// Zeros. `bits` is 32 or 8, and `device` is as in `Place`.
  Residual(std::size_t count, int bits, int device = -1);

  std::size_t count() const { return count_; }
  int bits() const { return bits_; }
  int device() const { return device_; }
  std::span<std::byte> bytes() const { return {bytes_.get(), size_of(count_, bits_)}; }
  /// Of the 32-bit form.
  float* floats() const { return reinterpret_cast<float*>(bytes_.get()); }
  Operand operand() const;
  /// On the host only.
  bool is_finite() const;

  /// The same values there, and if told to `widen`, in 32 bits. It is a copy only where need be.
  static std::shared_ptr<Residual> moved(std::shared_ptr<Residual> residual, int device,
                                         bool widen = false);

 private:
  std::size_t count_;
  int bits_;
  int device_;
  std::shared_ptr<std::byte> bytes_;
};

/// Carries a range of a residual over to its successor, for values that a call did not encode.
void carry_over(const Feedback& feedback, std::size_t first, std::size_t count);

}  // namespace thinwire
