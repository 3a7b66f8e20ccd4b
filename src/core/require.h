#pragma once

// Checking of arguments.

#include <stdexcept>
#include <string>
#include <string_view>

namespace thinwire {

/// Throws `std::invalid_argument` with `message` unless `condition` holds. For the caller's
/// mistakes.
inline void require(bool condition, std::string_view message) {
  if (!condition) throw std::invalid_argument(std::string(message));
}

}  // namespace thinwire
