#pragma once

// The threshold above which a push is checked for overflow in its codec.

namespace thinwire::kv {

/// A lossy codec can overflow on a finite gradient, as when it adds up squares. No codec does
/// unless the gradient comes within this factor of overflowing, so only such a push is decoded for
/// a check.
inline constexpr double kCodecHeadroom = 0x1p80;

}  // namespace thinwire::kv
