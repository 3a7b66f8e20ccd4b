#pragma once

// The number formats: each one turns fp32 values into bytes and back. This header has one factory
// for each family of formats, and codec.cpp maps codec names to the factories.
//
// A format cuts a tensor into blocks and encodes each block on its own, usually as a small header
// (a scale or a codebook) and then a short code for each value. The families are casts (half.h,
// meanstd.h), uniform quantization (int.h), codebook quantization (bins.h, blockwise.h), EDEN's
// quantization after a random rotation (eden.h), one- and two-bit codes (signs.h) and top-k
// sparsification (topk.h). docs/formats.md gives the byte layouts.
//
// NAME.h defines a format's layout and a scalar reference implementation. NAME.cpp has the SIMD
// kernels, which Highway compiles once for each instruction set, and the `Format` class that picks
// among them at run time. Every kernel, the CUDA ones in codec/gpu included, must give the same
// bits as the reference. A SIMD kernel leaves the values that do not fill a vector to the
// reference.

#include <memory>

#include "codec/format.h"
#include "codec/gpu/scheme.h"
#include "thinwire/core/dtype.h"

namespace thinwire {

class Options;
using FormatPtr = std::shared_ptr<const Format>;

/// The longest block, in values, that an option may ask for. It bounds the size of a message.
inline constexpr std::size_t kMaxBlockLength = std::size_t{1} << 20;

/// The in-memory layout of a floating-point dtype, as a format. Encoding is the usual cast.
const Format& storage_format(DType dtype);

/// With `clamp`, a finite value beyond fp16's range becomes the largest fp16, not infinity.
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
