#pragma once

// The format of a codec that the program has registered (thinwire/codec/custom.h). A block is the
// codec's own bytes, zeros up to one short of a multiple of 8 bytes, and a byte for its kind.

#include <string_view>
#include <vector>

#include "codec/formats/formats.h"
#include "thinwire/codec/custom.h"

namespace thinwire {

/// Adds `codec` to the registry under a valid `name`, or replaces the codec of that name.
void add_custom_codec(const std::string& name, std::shared_ptr<const CustomCodec> codec);
std::vector<std::string> custom_codec_names();
/// Returns the format for a term such as "mine:block=1024", or null if its name is not registered.
FormatPtr make_custom(std::string_view term);

}  // namespace thinwire
