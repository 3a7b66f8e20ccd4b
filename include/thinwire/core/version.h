#pragma once

// The library's version.

namespace thinwire {

/// Returns the version of the linked library, such as "1.2.3".
const char* version();

}  // namespace thinwire
