#pragma once

// Prints the engines' warnings, such as that a peer is silent.

#include <cstdio>
#include <string>

namespace thinwire {

/// Writes straight to standard error, bypassing Python, whose threads may all be blocked.
inline void print_warning(const std::string& message) {
  std::fprintf(stderr, "thinwire: %s\n", message.c_str());
}

}  // namespace thinwire
