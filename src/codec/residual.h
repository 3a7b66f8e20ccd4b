#pragma once

// The storage of error feedback residuals.

#include <memory>

#include "codec/step.h"
#include "thinwire/codec/gpu.h"

namespace thinwire {

/// One tensor's error feedback residual: the encoding error that is added to the next call's
/// values. It is stored as fp32, bf16 or block-wise int8, on the host or on a device.
class Residual {
 public:
  /// The block length of the 8-bit form. Ranges that are written separately must begin on a
  /// multiple of this length.
  static constexpr std::size_t kBlock = 256;

  /// Returns the size in bytes.
  static std::size_t size_of(std::size_t count, int bits);

  /// Allocates zeros. `bits` is 32, 16 or 8, and `device` is as in `Place`.
  Residual(std::size_t count, int bits, int device = -1);
  /// Uses the `size_of(count, bits)` bytes of `allocation`. They hold `values`, which is on the
  /// host, or else zeros, once the allocation's stream has finished the work that is queued on it.
  Residual(std::size_t count, int bits, int device, const DeviceAllocation& allocation,
           const Residual* values = nullptr);

  std::size_t count() const { return count_; }
  int bits() const { return bits_; }
  int device() const { return device_; }
  std::span<std::byte> bytes() const { return {bytes_.get(), size_of(count_, bits_)}; }
  /// Valid only for the 32-bit form.
  float* floats() const { return reinterpret_cast<float*>(bytes_.get()); }
  Operand operand() const;
  /// Valid only on the host.
  bool is_finite() const;

  /// Returns the same values on `device`, converted to 32 bits if `widen` is set. Copies only if
  /// necessary. A null `residual` gives null.
  static std::shared_ptr<Residual> to_device(std::shared_ptr<Residual> residual, int device,
                                             bool widen = false);

 private:
  std::size_t count_;
  int bits_;
  int device_;
  std::shared_ptr<std::byte> bytes_;
};

/// Copies a range of `feedback.before`, times its gain, to `feedback.after`. This is for values
/// that a call did not encode.
void carry_over(const Feedback& feedback, std::size_t first, std::size_t count);

}  // namespace thinwire
