#pragma once

// One factory for each family of formats. codec.cpp gives them their names.

#include <memory>

#include "codec/format.h"
#include "codec/gpu/scheme.h"
#include "thinwire/core/dtype.h"

namespace thinwire {

class Options;
using FormatPtr = std::shared_ptr<const Format>;

/// The longest block that an option may ask for. It bounds the size of a message.
inline constexpr std::size_t kLongestBlock = std::size_t{1} << 20;

/// How a floating dtype lies in memory, as a format. Encoding is the usual cast.
const Format& storage_format(DType dtype);

/// With `clamp`, finite values stay finite.
FormatPtr make_fp16(bool clamp);
FormatPtr make_bf16();
FormatPtr make_meanstd16(const Options& options);

/// `bits` is 4 or 8.
FormatPtr make_int(int bits, const Options& options);
FormatPtr make_uniform8(const Options& options);
FormatPtr make_quantile8(const Options& options);
FormatPtr make_blockwise8();

/// `bits` is from 1 to 4.
FormatPtr make_eden(int bits);
FormatPtr make_sign(const Options& options);
FormatPtr make_threshold1(const Options& options);
FormatPtr make_threshold2(const Options& options);
FormatPtr make_topk(const Options& options);

}  // namespace thinwire
