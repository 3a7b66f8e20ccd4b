#include "codec/step.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>

#include "codec/formats/formats.h"
#include "codec/low_rank/factors.h"
#include "codec/simd.h"
#include "codec/tile_math.h"
#include "core/bytes.h"
#include "core/float_mode.h"
#include "core/parallel.h"

namespace thinwire {
namespace {

constexpr std::size_t kTile = 4096;
constexpr std::size_t kValuesPerTask = 16 * kTile;  // Enough to repay waking a thread.

// Room for a tile: on the stack, or for long blocks on the heap once it is needed.
template <class T>
class Scratch {
 public:
  explicit Scratch(std::size_t count) : count_(count) {}  // NOLINT(*-member-init)

  T* get() {
    if (count_ <= kTile) return near_;
    if (!far_) far_ = std::make_unique_for_overwrite<T[]>(count_);
    return far_.get();
  }

 private:
  alignas(64) T near_[kTile];
  std::unique_ptr<T[]> far_;
  std::size_t count_;
};

template <class T>
void combine(Combine how, std::span<T> result, const std::byte* others, T weight = 1) {
  const auto apply = [&](auto pair) {
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] = pair(result[i], load<T>(others + i * sizeof(T)));
    }
  };
  if (how == Combine::kSum) apply([weight](T a, T b) -> T { return a + b * weight; });
  if (how == Combine::kMin) apply([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
  if (how == Combine::kMax) apply([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
}

// One thread's view of one tile at a time.
class Tile {
 public:
  Tile(const Step& step, std::size_t length)
      : step_(step),
        alone_(step.passes_through()),
        weighted_(std::ranges::any_of(step.inputs, [](auto& input) { return input.weight != 1; })),
        sum_(length),
        seen_(length),
        old_(length),
        term_(length),
        staging_(length) {}

  bool run(std::size_t first, std::size_t count) {
    first_ = first;
    count_ = count;
    const DType dtype = step_.inputs[0].dtype;
    if (step_.keeps_dtype()) {
      if (alone_) return copy();
      if (dtype == DType::kFloat64) return combine_as<double>();
      if (!is_floating(dtype)) return combine_integers(dtype);
    }
    return fused() || through_fp32();
  }

 private:
  bool copy() {
    deliver(fetch(step_.inputs[0]));
    return true;
  }

  // Unsigned sums wrap round, which is also right for signed values.
  bool combine_integers(DType dtype) {
    const bool sign = step_.combine != Combine::kSum && dtype <= DType::kInt64;
    switch (item_size(dtype)) {
      case 1:
        return sign ? combine_as<std::int8_t>() : combine_as<std::uint8_t>();
      case 2:
        return sign ? combine_as<std::int16_t>() : combine_as<std::uint16_t>();
      case 4:
        return sign ? combine_as<std::int32_t>() : combine_as<std::uint32_t>();
      default:
        return sign ? combine_as<std::int64_t>() : combine_as<std::uint64_t>();
    }
  }

  template <class T>
  bool combine_as() {
    T sum[kTile];
    std::memcpy(sum, fetch(step_.inputs[0]), count_ * sizeof(T));
    if (weighted_) {
      for (T& x : std::span(sum, count_)) x *= step_.inputs[0].weight;
    }
    for (const Operand& input : step_.inputs.subspan(1)) {
      combine(step_.combine, std::span(sum, count_), fetch(input), static_cast<T>(input.weight));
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
    if (step_.encoded) scatter(bytes, *step_.encoded);
    if (step_.decoded) scatter(bytes, *step_.decoded);
  }

  bool through_fp32() {
    // Unless `seen` itself is wanted, it is decoded straight into the output.
    const bool watched = step_.feedback.after || step_.check_finite;
    const bool rounded = item_size(step_.precision) == 2 &&
                         (watched || (step_.decoded && step_.decoded->dtype != step_.precision));
    const bool plain = step_.decoded && !watched && !rounded && !overwrites_a_term();
    float* direct = plain ? floats_of(*step_.decoded) : nullptr;
    const Write write = direct != nullptr ? stream() : Write::kSet;

    const float* old = step_.feedback.before ? floats_in(*step_.feedback.before, old_) : nullptr;
    const float* result = nullptr;
    if (step_.encoded) {
      result = add_up(old);
      put(result, *step_.encoded);
      if (!step_.decoded && !watched) return true;
    }
    const std::span seen(direct != nullptr ? direct : seen_.get(), count_);
    if (step_.encoded || alone_) {
      get(step_.encoded ? *step_.encoded : step_.inputs[0], seen, write);
    } else {
      sum_inputs(seen);
    }

    if (rounded) {
      storage_format(step_.precision).encode(seen, {}, staging());
      storage_format(step_.precision).decode(staging(), {}, seen, Write::kSet);
    }
    if (step_.decoded && direct == nullptr) put(seen.data(), *step_.decoded);
    if (step_.feedback.after) return remember(result, seen, old);
    return !step_.check_finite || tile_math::all_finite(seen);
  }

  // Whether the format has done all of the tile's work in one pass.
  bool fused() const {
    const auto& [before, after, gain, beta] = step_.feedback;
    if (!before || beta != 0 || !alone_ || step_.decoded || step_.precision != DType::kFloat32) {
      return false;
    }
    const float* values = floats_of(step_.inputs[0]);
    const Residuals residuals{floats_of(*before), gain, floats_of(*after), stream()};
    return values != nullptr && residuals.before != nullptr && residuals.after != nullptr &&
           step_.encoded->format().encode_fused({values, count_}, residuals,
                                                step_.encoded->address(first_));
  }

  Write stream() const { return step_.count >= kBeyondCache ? Write::kStream : Write::kSet; }
  bool overwrites_a_term() const {
    const auto is_output = [this](auto& input) { return input.bytes == step_.decoded->bytes; };
    return !step_.encoded && !alone_ && std::ranges::any_of(step_.inputs, is_output);
  }

  void sum_weighted(std::span<float> sum) {
    const Operand& first = step_.inputs[0];
    get(first, sum, Write::kSet);
    if (first.weight != 1) tile_math::scale(sum, static_cast<float>(first.weight));
    for (const Operand& input : step_.inputs.subspan(1)) {
      tile_math::add_scaled(sum, sum.data(), floats_in(input, term_),
                            static_cast<float>(input.weight));
    }
    tile_math::finish_sum(sum, step_.divisor);
  }

  void sum_inputs(std::span<float> sum) {
    if (weighted_) return sum_weighted(sum);
    const bool adding = step_.combine == Combine::kSum && step_.inputs.size() > 1;
    const float* first = adding ? floats_of(step_.inputs[0]) : nullptr;
    const float* second = first != nullptr ? floats_of(step_.inputs[1]) : nullptr;
    if (second != nullptr) {
      tile_math::add_scaled(sum, first, second, 1);  // One pass for two.
    } else {
      get(step_.inputs[0], sum, Write::kSet);
    }
    for (const Operand& input : step_.inputs.subspan(second != nullptr ? 2 : 1)) {
      if (step_.combine == Combine::kSum) {
        get(input, sum, Write::kAdd);
      } else {
        combine(step_.combine, sum, reinterpret_cast<const std::byte*>(floats_in(input, term_)));
      }
    }
    tile_math::finish_sum(sum, step_.divisor);
  }

  const float* add_up(const float* old) {
    if (!alone_) sum_inputs({sum_.get(), count_});
    const float* sum = alone_ ? floats_in(step_.inputs[0], sum_) : sum_.get();
    if (old == nullptr && alone_ && step_.decoded && step_.feedback.after) {
      get(step_.inputs[0], {sum_.get(), count_}, Write::kSet);  // The output may overwrite it.
      return sum_.get();
    }
    if (old == nullptr) return sum;
    tile_math::add_scaled({sum_.get(), count_}, sum, old, step_.feedback.gain);
    return sum_.get();
  }

  // Leaves the new residual, and says whether it is finite. It cannot be unless `seen` is.
  bool remember(const float* result, std::span<float> seen, const float* old) {
    const auto& [before, after, gain, beta] = step_.feedback;
    if (float* plain = floats_of(*after); plain != nullptr && beta == 0) {
      return tile_math::subtract({plain, count_}, result, seen.data(), stream() == Write::kStream);
    }
    const std::span<float> error = seen;
    tile_math::subtract(error, result, seen.data(), /*stream=*/false);
    if (beta != 0) {
      tile_math::scale(error, 1 - beta);
      if (old != nullptr) tile_math::add_scaled(error, error.data(), old, beta * gain);
    }
    put(error.data(), *after);
    return tile_math::all_finite(error);
  }

  void get(const Operand& from, std::span<float> out, Write write) {
    from.format().decode(fetch(from), {from.noise.seed, first_}, out, write);
  }

  void put(const float* values, const Operand& to) {
    std::byte* bytes = to.addressable() ? to.address(first_) : staging();
    to.format().encode({values, count_}, {to.noise.seed, first_}, bytes);
    scatter(bytes, to);
  }

  // The tile's bytes, gathered if need be. They last until `staging` is next used.
  const std::byte* fetch(const Operand& from) {
    if (from.addressable()) return from.address(first_);
    if (from.packed) {
      from.packed->read(first_ - from.noise.first, count_, staging());
    } else {
      from.strided->read(from.skip + first_, count_, staging());
    }
    return staging();
  }

  void scatter(const std::byte* bytes, const Operand& to) {
    if (to.packed) return to.packed->write(first_ - to.noise.first, count_, bytes);
    if (to.strided != nullptr) return to.strided->write(to.skip + first_, count_, bytes);
    std::byte* const place = to.address(first_);
    if (place != bytes) tile_math::copy(place, bytes, count_ * item_size(to.dtype));
  }

  // Null unless the operand is a plain array of floats.
  float* floats_of(const Operand& operand) const {
    const bool plain = operand.lossy == nullptr && operand.addressable() &&
                       operand.dtype == DType::kFloat32 &&
                       reinterpret_cast<std::uintptr_t>(operand.bytes) % alignof(float) == 0;
    return plain ? reinterpret_cast<float*>(operand.address(first_)) : nullptr;
  }

  // The operand's values where they lie, or else decoded into `spare`.
  const float* floats_in(const Operand& operand, Scratch<float>& spare) {
    if (const float* plain = floats_of(operand)) return plain;
    get(operand, {spare.get(), count_}, Write::kSet);
    return spare.get();
  }

  std::byte* staging() { return reinterpret_cast<std::byte*>(staging_.get()); }

  const Step& step_;
  const bool alone_;
  const bool weighted_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
  Scratch<float> sum_;
  Scratch<float> seen_;
  Scratch<float> old_;
  Scratch<float> term_;
  Scratch<double> staging_;
};

// Whole blocks of every operand.
std::size_t tile_length(const Step& step) {
  std::size_t unit = 1;
  const auto fit = [&unit](const std::optional<Operand>& operand) {
    if (!operand) return;
    if (operand->packed) unit = std::lcm(unit, lossless::kBlock);
    if (operand->lossy != nullptr) unit = std::lcm(unit, operand->lossy->block_length());
  };
  for (const Operand& input : step.inputs) fit(input);
  fit(step.encoded);
  fit(step.feedback.before);
  fit(step.feedback.after);
  return std::max(unit, kTile / unit * unit);
}

bool run_range(const Step& step, std::size_t length, std::size_t first, std::size_t end) {
  const DefaultFloatMode float_mode;
  Tile tile(step, std::min(length, end - first));
  bool finite = true;
  std::uint64_t checksum = 0;
  for (; first < end; first += length) {
    const std::size_t count = std::min(length, end - first);
    finite &= tile.run(first, count);
    if (step.checksum != nullptr && step.encoded->addressable()) {
      const std::span bytes(step.encoded->address(first), step.encoded->address(first + count));
      checksum += tile_math::checksum(bytes, bytes.data() - step.encoded->bytes);
    }
  }
  if (step.checksum != nullptr) *step.checksum += checksum;
  if (step.count >= kBeyondCache) hwy::FlushStream();
  return finite;
}

}  // namespace

std::size_t payload_bound(const Codec& codec, DType dtype, std::size_t count) {
  if (codec.low_rank() != nullptr) return low_rank::Factors::payload_size(codec, count);
  if (codec.packed()) return lossless::Payload::size_bound(dtype, count);
  return codec.exact() ? count * item_size(dtype) : codec.format()->encoded_size(count);
}

std::optional<std::size_t> measure_payload(const Codec& codec, DType dtype, std::size_t count,
                                           std::span<const std::byte> bytes) {
  if (codec.packed()) return lossless::Payload::measure(dtype, count, bytes);
  const std::size_t size = payload_bound(codec, dtype, count);
  return size <= bytes.size() ? std::optional(size) : std::nullopt;
}

Operand Operand::dense(const TensorView& tensor, std::size_t skip) {
  if (!tensor.contiguous()) return {.dtype = tensor.dtype(), .strided = &tensor, .skip = skip};
  return {.dtype = tensor.dtype(), .bytes = tensor.data() + skip * item_size(tensor.dtype())};
}

Operand Operand::encoded(const Codec& codec, DType dtype, std::size_t count, const std::byte* bytes,
                         Noise noise) {
  // One type serves inputs and outputs, and inputs are only read.
  Operand operand{dtype, codec.format(), const_cast<std::byte*>(bytes), noise};
  if (codec.packed()) operand.packed.emplace(dtype, count, operand.bytes);
  return operand;
}

std::byte* Operand::address(std::size_t first) const {
  const std::size_t before = first - noise.first;
  return bytes + (lossy != nullptr ? lossy->encoded_size(before) : before * item_size(dtype));
}

Feedback Feedback::from(std::size_t skip) const {
  Feedback shifted = *this;
  if (before) shifted.before->bytes = before->address(skip);
  if (after) shifted.after->bytes = after->address(skip);
  return shifted;
}

const Format& Operand::format() const { return lossy != nullptr ? *lossy : storage_format(dtype); }

bool Step::keeps_dtype() const {
  const DType dtype = inputs[0].dtype;
  const auto exact = [dtype](const std::optional<Operand>& operand) {
    return !operand || (operand->lossy == nullptr && operand->dtype == dtype);
  };
  const bool narrows = item_size(precision) == 2 && precision != dtype;
  return !check_finite && !narrows && exact(encoded) && exact(decoded) &&
         std::ranges::all_of(inputs, exact);
}

int simplify_weights(std::vector<Operand>& inputs) {
  const Operand first = inputs.front();
  std::erase_if(inputs, [](const Operand& input) { return input.weight == 0; });
  if (inputs.empty()) inputs.push_back(first);
  const int count = static_cast<int>(inputs.size());
  if (std::ranges::any_of(inputs, [&](auto& input) { return input.weight != 1.0 / count; }))
    return 1;
  for (Operand& input : inputs) input.weight = 1;
  return count;
}

bool run(const Step& step) {
  const std::size_t end = step.first + step.count;
  const std::size_t tile = tile_length(step);
  if (step.encoded && step.encoded->packed) {  // Each block begins where the last one ended.
    const bool finite = run_range(step, tile, step.first, end);
    if (step.checksum != nullptr)
      *step.checksum += tile_math::checksum(step.encoded->packed->bytes(), 0);
    return finite;
  }
  const std::size_t per_task = round_up(kValuesPerTask, tile);
  if (step.count <= per_task) return run_range(step, tile, step.first, end);
  std::atomic<bool> finite = true;
  parallel_for(ceil_div(step.count, per_task), [&](std::size_t task) {
    const std::size_t first = step.first + task * per_task;
    if (!run_range(step, tile, first, std::min(first + per_task, end))) finite = false;
  });
  return finite;
}

}  // namespace thinwire
