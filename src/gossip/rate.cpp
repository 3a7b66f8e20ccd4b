// The default step size of CHOCO. The step size in CHOCO's proof is a thousand times too small to
// use. With a relative squared error of e, a copy closes 1 - sqrt(e) of its distance from its
// tensor in each round. Tensors that move no faster than that do not diverge from their copies.

#include <cmath>
#include <mutex>

#include "codec/tile_math.h"
#include "core/blocking.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire {
namespace {

constexpr double kNegligibleError = 0.02;
constexpr double kThresholdError = 0.81;
constexpr int kRounds = 64;
constexpr double kMinRate = 1e-4;

// Returns the codec's worst relative squared error on nearly normal values, and then repeatedly on
// their own residual. A codec gets only such residuals once the copy has nearly caught up, and
// "sign" and "topk" do far worse on them. The values do not come from a library's generator, whose
// bits might differ between ranks.
double measure_error(const Codec& codec) {
  std::vector<float> values(1 << 16);
  for (std::size_t i = 0; i < values.size(); ++i) {
    int sum = 0;
    for (int draw = 0; draw < 12; ++draw) sum += static_cast<int>(random_word(i, draw) >> 48);
    values[i] = static_cast<float>(sum) / 0x1p16F - 6;
  }
  std::vector<float> decoded(values.size());
  double worst = 0;
  for (int round = 0; round < kRounds; ++round) {
    decode(encode(values, codec, round), decoded);
    tile_math::subtract(values, values.data(), decoded.data(), /*stream=*/false);
    const double error = tile_math::sum_of_squares(values) / std::ssize(values);
    worst = std::max(worst, error);
    if (error < kNegligibleError) break;
    tile_math::scale(values, static_cast<float>(1 / std::sqrt(error)));
  }
  return worst;
}

double relative_error(const Codec& codec, const Shape& shape) {
  if (const LowRankOptions* options = codec.low_rank()) {
    const std::size_t columns = std::max<std::size_t>(options->columns, 1);
    const std::size_t side = std::max<std::size_t>(std::min(count_of(shape) / columns, columns), 1);
    return 1 - std::min(static_cast<double>(options->rank) / static_cast<double>(side), 0.75);
  }
  // A threshold codec's threshold is in the tensor's own units, so a sample would say nothing.
  if (Codec(codec.format_name()).has_feedback()) return kThresholdError;
  static BlockingMutex mutex;
  // A name that is registered again stands for another codec.
  using Key = std::pair<std::string, const CustomCodec*>;
  static auto& cache = *new std::map<Key, double>;
  const Key key(codec.name(), codec.custom());
  const std::lock_guard lock(mutex);
  const auto found = cache.find(key);
  return found != cache.end() ? found->second : cache[key] = measure_error(codec);
}

}  // namespace

double consensus_rate(const Codec& codec, const Shape& shape) {
  const Codec applied = codec.without_feedback().with_columns(shape.empty() ? 1 : shape.back());
  const double error = applied.exact() ? 0 : relative_error(applied, shape);
  return error < kNegligibleError ? 1 : std::max(1 - std::sqrt(error), kMinRate);
}

}  // namespace thinwire
