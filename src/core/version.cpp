#include "thinwire/core/version.h"

namespace thinwire {

const char* version() { return THINWIRE_VERSION; }

}  // namespace thinwire
