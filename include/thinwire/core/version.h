#pragma once

namespace thinwire {

/// Of the library that is linked, such as "1.2.3".
const char* version();

}  // namespace thinwire
