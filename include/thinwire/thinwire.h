#pragma once

#include "thinwire/codec/chunked.h"
#include "thinwire/codec/encode.h"
#include "thinwire/codec/gpu.h"
#include "thinwire/codec/hivemind.h"
#include "thinwire/codec/instruction_set.h"
#include "thinwire/collective/group.h"
#include "thinwire/core/error.h"
#include "thinwire/core/threads.h"
#include "thinwire/transport/carrier.h"
#include "thinwire/transport/engines.h"
#include "thinwire/transport/memory.h"
#include "thinwire/transport/tcp.h"
