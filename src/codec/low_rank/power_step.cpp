#include "codec/low_rank/power_step.h"

#include "codec/formats/formats.h"
#include "codec/low_rank/on_device.h"
#include "codec/tile_math.h"
#include "thinwire/core/threads.h"

namespace thinwire::low_rank {
namespace {

// The most values of Q in one task of the second pass, which are to stay in the second cache.
constexpr std::size_t kLargestPiece = std::size_t{1} << 16;

alignas(64) constexpr float kZeros[Tile::kValues] = {};

// Subtracting less than this from a float cannot overflow.
constexpr double kSafeBound = 1e30;

}  // namespace

PowerStep::PowerStep(TensorView x, std::size_t skip, std::size_t count, const Codec& codec,
                     StreamCall& call)
    : x_(std::move(x)),
      skip_(skip),
      codec_(codec),
      matrix_(MatrixShape::of(codec, count)),
      rank_(codec.low_rank()->rank),
      call_(call),
      pt_(rank_, matrix_.rows),
      qt_(std::make_shared<Matrix>(rank_, matrix_.columns)) {}

Passes PowerStep::find_p() {
  if (!x_.place().on_host()) {
    return {Pass::single([this] {
      recall_q();
      on_device::find_p(x_, skip_, call_.feedback(), *qt_, call_.low_rank().seed, pt_);
    })};
  }
  const auto choose_q = [this] {
    recall_q();
    orthonormalize(*qt_, call_.low_rank().seed);
    q_ = qt_->transposed(kWidth);
  };
  return {Pass::single(choose_q),
          {ceil_div(matrix_.rows, kBand), 2 * kBand * matrix_.columns * rank_,
           [this](std::size_t band) { project(band); }}};
}

Passes PowerStep::find_q() {
  if (!x_.place().on_host()) {
    return {Pass::single([this] {
      on_device::find_q(device_matrix(), pt_, *qt_, x_.place());
      p_ = Panels(pt_, kStrip);
      next_q_ = Panels(*qt_, kWidth);
    })};
  }
  const auto choose_p = [this] {
    orthonormalize(pt_);
    q_ = {0, 0};
    p_ = Panels(pt_, kStrip);
    next_q_ = Panels(rank_, matrix_.columns, kWidth);
  };
  const std::size_t columns = matrix_.columns;
  const std::size_t pieces = round_up(ceil_div(columns * rank_, kLargestPiece), num_threads());
  const std::size_t piece = round_up(ceil_div(columns, pieces), 4 * kWidth);
  const auto project_piece = [this, piece, columns](std::size_t number) {
    project_back(number * piece, std::min(piece, columns - number * piece));
  };
  return {Pass::single(choose_p),
          {ceil_div(columns, piece), piece * matrix_.rows * rank_, project_piece}};
}

void PowerStep::conclude(Sent sent) {
  const double bound = sent.factors->bound();
  bool finite = std::isfinite(bound) && is_finite(*qt_);
  if (finite && codec_.has_feedback() && !x_.place().on_host()) {
    finite = on_device::deduct(sent, device_matrix(), x_.place());
  } else if (finite && codec_.has_feedback()) {
    const bool safe = bound < kSafeBound;
    call_.low_rank().after->sent = std::move(sent);
    finite = safe || call_.low_rank().after->settled()->is_finite();
  }
  call_.low_rank().qt = codec_.remembers() ? qt_ : nullptr;
  call_.low_rank().finite = finite;
}

Passes PowerStep::encode(std::byte* payload) {
  Passes passes = find_p();
  for (Pass& pass : find_q()) passes.push_back(std::move(pass));
  passes.push_back(Pass::single([this, payload] {
    Factors::write(codec_, pt_, *qt_, payload);
    const bool rounded = codec_.low_rank()->quantized();
    conclude({std::make_shared<Factors>(rounded ? Factors::read(codec_, matrix_.count(), payload)
                                                : Factors(std::move(p_), std::move(next_q_))),
              Rounding::of_receiver(x_.dtype())});
  }));
  return passes;
}

void PowerStep::recall_q() {
  if (const auto& last = call_.low_rank().qt; last && codec_.low_rank()->warm_start) {
    for (std::size_t k = 0; k < std::min(rank_, last->rows()); ++k) {
      std::ranges::copy(last->row(k), qt_->row(k).begin());
    }
  }
}

void PowerStep::project(std::size_t band) {
  const std::size_t top = band * kBand;
  const Write write = matrix_.count() >= kWorthStreaming ? Write::kStream : Write::kSet;
  Matrix p(kBand, rank_);
  alignas(64) float widened[Tile::kValues];
  alignas(64) float owed[Tile::kValues];
  for_each_tile(matrix_, band, [&](const Tile& tile) {
    Project job{.blocks = tile.blocks(),
                .x = input(tile, widened),
                .a = call_.low_rank().after->at(tile),
                .write = write,
                .q = q_.all().from(tile.left, 0),
                .p = p.all().from(tile.top - top, 0)};
    set_residual(tile, owed, job);
    run(job);
  });
  transpose(p.all(), std::min(kBand, matrix_.rows - top), rank_, pt_.all().from(0, top));
}

// A tile of x where it lies, or else as floats in `spare`.
Blocks<const float> PowerStep::input(const Tile& tile, float* spare) const {
  const std::size_t corner = skip_ + tile.top * matrix_.columns + tile.left;
  if (x_.contiguous() && x_.dtype() == DType::kFloat32 && tile.whole()) {
    return Blocks<const float>::in(
        {reinterpret_cast<const float*>(x_.data()) + corner, matrix_.columns});
  }
  if (!tile.whole()) std::fill_n(spare, Tile::kValues, 0);
  std::byte staging[Tile::kColumns * sizeof(double)];
  for (std::size_t i = 0; i < tile.rows; ++i) {
    const std::size_t first = corner + i * matrix_.columns;
    const std::byte* bytes = x_.contiguous() ? x_.data() + first * item_size(x_.dtype()) : staging;
    if (bytes == staging) x_.read(first, tile.columns, staging);
    storage_format(x_.dtype())
        .decode(bytes, {}, {spare + i * Tile::kColumns, tile.columns}, Write::kSet);
  }
  return Blocks<const float>::in({spare, Tile::kColumns});
}

// The kernel subtracts what was sent in the usual case. In the others, `spare` gets the residual.
void PowerStep::set_residual(const Tile& tile, float* spare, Project& job) const {
  const Remainder* remainder = call_.low_rank().before.get();
  const auto& [plain, unused, gain, beta] = call_.feedback();
  job.before = remainder != nullptr || plain ? spare : kZeros;
  if (remainder != nullptr) {
    const Sent& sent = remainder->sent;
    if (sent.rounding.exact() && gain == 1) {
      job.before = remainder->at(tile);
      job.sent = sent.factors->outer(tile);
      return;
    }
    remainder->settle(tile, spare);
  } else if (plain) {
    pack(tile, {reinterpret_cast<const float*>(plain->bytes), matrix_.columns}, spare);
  }
  if (gain != 1 && job.before == spare) tile_math::scale({spare, tile.blocks() * kBlock}, gain);
}

void PowerStep::project_back(std::size_t left, std::size_t columns) {
  const Remainder& a = *call_.low_rank().after;
  for (std::size_t top = 0; top < matrix_.rows; top += kStrip) {
    run(ProjectBack{ceil_div(columns, kWidth), a.at({top, left}), p_.at(top), next_q_.at(left),
                    rank_});
  }
  next_q_.copy_to(*qt_, left, columns);
}

}  // namespace thinwire::low_rank
