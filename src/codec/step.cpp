#include "codec/step.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "codec/formats/formats.h"
#include "codec/simd.h"
#include "codec/tile_math.h"
#include "core/bytes.h"
#include "core/float_mode.h"
#include "core/parallel.h"

namespace thinwire {
namespace {

constexpr std::size_t kTile = Format::kMaxBlockLength;
constexpr std::size_t kValuesPerTask = 16 * kTile;  // Enough to repay waking a thread.
constexpr std::size_t kBeyondCache = std::size_t{4} << 20;

// One thread's view of one tile at a time.
class Tile {
 public:
  explicit Tile(const Step& step) : step_(step) {}  // NOLINT(*-member-init): scratch memory

  bool run(std::size_t first, std::size_t count) {
    first_ = first;
    count_ = count;
    const DType dtype = step_.inputs[0].dtype;
    if (all_exact_in(dtype)) {
      if (step_.inputs.size() == 1 && step_.divisor == 1) return copy();
      if (dtype == DType::kFloat64) return sum_as<double>();
      // Unsigned sums wrap round, which is also right for signed values.
      if (!is_floating(dtype) && item_size(dtype) == 1) return sum_as<std::uint8_t>();
      if (!is_floating(dtype) && item_size(dtype) == 2) return sum_as<std::uint16_t>();
      if (!is_floating(dtype) && item_size(dtype) == 4) return sum_as<std::uint32_t>();
      if (!is_floating(dtype)) return sum_as<std::uint64_t>();
    }
    return through_fp32();
  }

 private:
  bool all_exact_in(DType dtype) const {
    const auto exact = [dtype](const std::optional<Operand>& operand) {
      return !operand || (operand->lossy == nullptr && operand->dtype == dtype);
    };
    return !step_.check_finite && exact(step_.encoded) && exact(step_.decoded) &&
           std::ranges::all_of(step_.inputs, exact);
  }

  bool copy() {
    deliver(fetch(step_.inputs[0]));
    return true;
  }

  template <class T>
  bool sum_as() {
    T sum[kTile];
    std::memcpy(sum, fetch(step_.inputs[0]), count_ * sizeof(T));
    for (const Operand& input : step_.inputs.subspan(1)) {
      const std::byte* addend = fetch(input);
      for (std::size_t i = 0; i < count_; ++i) sum[i] += load<T>(addend + i * sizeof(T));
    }
    if constexpr (std::is_floating_point_v<T>) {
      for (T& x : std::span(sum, count_)) {
        x = std::isnan(x) ? std::numeric_limits<T>::quiet_NaN() : x / step_.divisor;
      }
    }
    deliver(reinterpret_cast<const std::byte*>(sum));
    return true;
  }

  // Writes exact bytes to each output.
  void deliver(const std::byte* bytes) {
    for (const auto& output : {step_.encoded, step_.decoded}) {
      if (!output) continue;
      if (output->strided != nullptr) {
        output->strided->write(output->skip + first_, count_, bytes);
      } else if (address(*output) != bytes) {
        std::memcpy(address(*output), bytes, count_ * item_size(output->dtype));
      }
    }
  }

  bool through_fp32() {
    const Feedback& feedback = step_.feedback;
    // Unless `seen` itself is wanted, it is decoded straight into the output.
    const bool watched = feedback.after != nullptr || step_.check_finite;
    const bool rounded = item_size(step_.precision) == 2 &&
                         (watched || (step_.decoded && step_.decoded->dtype != step_.precision));
    float* direct = step_.decoded && !watched && !rounded ? floats_of(*step_.decoded) : nullptr;
    const Write write =
        direct != nullptr && step_.count >= kBeyondCache ? Write::kStream : Write::kSet;
    const std::span seen(direct != nullptr ? direct : seen_, count_);

    const float* result = nullptr;
    if (step_.encoded) {
      result = add_up({sum_, count_});
      put(result, *step_.encoded);
      if (!step_.decoded && !watched) return true;
      get(*step_.encoded, seen, write);
    } else if (step_.inputs.size() == 1 && step_.divisor == 1) {
      get(step_.inputs[0], seen, write);
    } else {
      add_up(seen);
    }

    if (rounded) {
      storage_format(step_.precision).encode(seen, {}, staging_);
      storage_format(step_.precision).decode(staging_, {}, seen, Write::kSet);
    }
    if (step_.decoded && direct == nullptr) put(seen.data(), *step_.decoded);
    if (feedback.after == nullptr) return !step_.check_finite || tile_math::all_finite(seen);
    const std::span residual(feedback.after + first_, count_);
    tile_math::add_scaled(residual, result, seen.data(), -1);
    return tile_math::all_finite(residual);  // It cannot be finite unless `seen` is.
  }

  // Returns where the result is: in `sum`, unless it is just the one input.
  const float* add_up(std::span<float> sum) {
    const bool alone = step_.inputs.size() == 1 && step_.divisor == 1;
    const float* result = alone ? floats_of(step_.inputs[0]) : nullptr;
    if (result == nullptr) {
      get(step_.inputs[0], sum, Write::kSet);
      for (const Operand& input : step_.inputs.subspan(1)) get(input, sum, Write::kAdd);
      if (!alone) tile_math::finish_sum(sum, step_.divisor);
      result = sum.data();
    }
    if (step_.feedback.before == nullptr) return result;
    tile_math::add_scaled(sum, result, step_.feedback.before + first_, step_.feedback.gain);
    return sum.data();
  }

  void get(const Operand& from, std::span<float> out, Write write) {
    format_of(from).decode(fetch(from), {from.noise.seed, first_}, out, write);
  }

  void put(const float* values, const Operand& to) {
    std::byte* bytes = to.strided != nullptr ? staging_ : address(to);
    format_of(to).encode({values, count_}, {to.noise.seed, first_}, bytes);
    if (to.strided != nullptr) to.strided->write(to.skip + first_, count_, bytes);
  }

  // The tile's bytes, gathered if need be. They last until `staging_` is next used.
  const std::byte* fetch(const Operand& from) {
    if (from.strided == nullptr) return address(from);
    from.strided->read(from.skip + first_, count_, staging_);
    return staging_;
  }

  std::byte* address(const Operand& operand) const {
    const std::size_t before = first_ - operand.noise.first;
    return operand.bytes + (operand.lossy != nullptr ? operand.lossy->encoded_size(before)
                                                     : before * item_size(operand.dtype));
  }

  // Null unless the operand is a plain array of floats.
  float* floats_of(const Operand& operand) const {
    const bool plain = operand.lossy == nullptr && operand.strided == nullptr &&
                       operand.dtype == DType::kFloat32 &&
                       reinterpret_cast<std::uintptr_t>(operand.bytes) % alignof(float) == 0;
    return plain ? reinterpret_cast<float*>(address(operand)) : nullptr;
  }

  static const Format& format_of(const Operand& operand) {
    return operand.lossy != nullptr ? *operand.lossy : storage_format(operand.dtype);
  }

  const Step& step_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
  alignas(64) float sum_[kTile];
  alignas(64) float seen_[kTile];
  alignas(64) std::byte staging_[kTile * sizeof(double)];
};

bool run_range(const Step& step, std::size_t first, std::size_t end) {
  const DefaultFloatMode float_mode;
  Tile tile(step);
  bool finite = true;
  for (; first < end; first += kTile) finite &= tile.run(first, std::min(kTile, end - first));
  if (step.count >= kBeyondCache) hwy::FlushStream();
  return finite;
}

}  // namespace

std::size_t payload_size(const Codec& codec, DType dtype, std::size_t count) {
  return codec.exact() ? count * item_size(dtype) : codec.format()->encoded_size(count);
}

Operand Operand::dense(const TensorView& tensor, std::size_t skip) {
  if (!tensor.contiguous()) return {.dtype = tensor.dtype(), .strided = &tensor, .skip = skip};
  return {.dtype = tensor.dtype(), .bytes = tensor.data() + skip * item_size(tensor.dtype())};
}

Operand Operand::encoded(const Codec& codec, DType dtype, const std::byte* bytes, Noise noise) {
  // One type serves inputs and outputs, and inputs are only read.
  return {dtype, codec.format(), const_cast<std::byte*>(bytes), noise};
}

bool run(const Step& step) {
  const std::size_t end = step.first + step.count;
  if (step.count <= kValuesPerTask) return run_range(step, step.first, end);
  std::atomic<bool> finite = true;
  parallel_for(ceil_div(step.count, kValuesPerTask), [&](std::size_t task) {
    const std::size_t first = step.first + task * kValuesPerTask;
    if (!run_range(step, first, std::min(first + kValuesPerTask, end))) finite = false;
  });
  return finite;
}

}  // namespace thinwire
