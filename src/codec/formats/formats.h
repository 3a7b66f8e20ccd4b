#pragma once

// One factory for each family of formats. codec.cpp gives them their names.

#include <memory>

#include "thinwire/codec/format.h"
#include "thinwire/core/dtype.h"

namespace thinwire {

/// How a floating dtype lies in memory, as a format. Encoding is the usual cast.
const Format& storage_format(DType dtype);

/// With `clamp`, finite values stay finite.
std::shared_ptr<const Format> make_fp16(bool clamp);
std::shared_ptr<const Format> make_bf16();

inline constexpr std::size_t kDefaultIntBlock = 256;
inline constexpr std::size_t kMinIntBlock = 32;
/// `bits` is 4 or 8, and `block` a power of two from `kMinIntBlock` to `Format::kMaxBlockLength`.
std::shared_ptr<const Format> make_int(int bits, std::size_t block);

/// `bits` is from 1 to 4.
std::shared_ptr<const Format> make_eden(int bits);

}  // namespace thinwire
