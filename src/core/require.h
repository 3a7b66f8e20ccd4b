#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace thinwire {

/// For the caller's mistakes.
inline void require(bool condition, std::string_view complaint) {
  if (!condition) throw std::invalid_argument(std::string(complaint));
}

}  // namespace thinwire
