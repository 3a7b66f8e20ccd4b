#pragma once

namespace thinwire::kv {

/// A lossy codec can overflow on a finite gradient, as when it adds up squares. None does unless
/// the gradient comes within this factor of overflowing. Only such a push is decoded for a check.
inline constexpr double kCodecHeadroom = 0x1p80;

}  // namespace thinwire::kv
