#pragma once

#include <cstdio>
#include <string>

namespace thinwire {

/// Straight to standard error, and not through Python, whose threads may all be blocked.
inline void print_warning(const std::string& message) {
  std::fprintf(stderr, "thinwire: %s\n", message.c_str());
}

}  // namespace thinwire
