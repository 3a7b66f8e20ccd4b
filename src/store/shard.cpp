#include "store/shard.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numbers>

#include "codec/envelope.h"
#include "codec/simd.h"
#include "core/float_mode.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire::kv {
namespace {

constexpr std::size_t kRowsAhead = 4;

// Box and Muller's transform.
std::pair<float, float> normal_pair(std::uint64_t word) {
  const float radius = std::sqrt(-2 * std::log(static_cast<float>((word >> 32) + 1) * 0x1p-32F));
  const float angle = static_cast<float>(word & 0xffffff) * 0x1p-23F * std::numbers::pi_v<float>;
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

}  // namespace

Shard::Shard(Cuts cuts, Range sections)
    : cuts_(std::move(cuts)),
      sections_(sections),
      pieces_(cuts_.pieces_of(sections)),
      rows_(cuts_.rows_of(pieces_)),
      arrays_{Array(wide(cuts_.dtype), cuts_.shape_of(rows_.count), {})} {}

std::size_t Shard::checked(std::uint64_t piece) const {
  if (piece - pieces_.first >= pieces_.count) throw DecodeError("another server has that piece");
  return piece;
}

TensorView Shard::piece_of(const Array& array, std::size_t piece) const {
  return cuts_.piece(array.view(), piece, rows_.first);
}

// One for all shards, so that it stays in the cache.
TensorView Shard::scratch(std::size_t piece, DType dtype) const {
  thread_local std::vector<double> room;
  const Shape shape = cuts_.shape_of(cuts_.rows_of({piece, 1}).count);
  room.resize(std::max(room.size(), count_of(shape)));
  return {room.data(), dtype, shape};
}

Gradient Shard::read_gradient(const PushTag& tag, const Buffer& body) const {
  Gradient gradient{tag.form, body};
  ByteReader reader(body.bytes(), "push");
  if (tag.form > Form::kSpoilt) reader.fail("its form is unknown");
  if (tag.form == Form::kRows) {
    gradient.rows = get_row_numbers(reader, rows_);
    gradient.values = zeros(gradient.rows.size());
    get_rows(reader, cuts_, gradient.values->view(), gradient.rows.size());
  }
  if (tag.form != Form::kPiece) return gradient;

  const TensorView like = piece_of(arrays_[0], checked(tag.piece));
  const Envelope envelope = Envelope::open(body.bytes());
  const auto& [sent, shape, codec, seed] = envelope.info;
  if (shape != like.shape() || (sent != dtype() && !(is_floating(sent) && is_floating(dtype()))))
    reader.fail("it does not fit its key");
  if (codec.low_rank() != nullptr) {
    gradient.values = Array(sent, shape, {});
    decode(body.bytes(), gradient.values->view());
    gradient.piece = Operand::dense(gradient.values->view());
    return gradient;
  }
  envelope.verify(body.bytes());
  const std::byte* const payload = body.bytes().last(envelope.payload_size).data();
  gradient.codec = codec;
  gradient.piece = Operand::encoded(codec, sent, like.count(), payload, {seed});
  return gradient;
}

void Shard::keep_states(Kind kind, std::size_t count) {
  if (std::exchange(kind_, kind) != kind) {
    arrays_.erase(arrays_.begin() + 1, arrays_.end());
    steps_ = 0;
  }
  while (arrays_.size() <= count) arrays_.push_back(zeros(rows_.count));
}

Update Shard::begin_update(Rule rule) {
  if (!is_floating(dtype()) && rule.kind != Kind::kReplace) rule = Rule({"add"});
  const bool fresh = rule.kind != kind_ || arrays_.size() == 1;
  keep_states(rule.kind, rule.states());
  return {rule, ++steps_, fresh};
}

void Shard::apply(const Update& update, const std::byte* gradient, Range some_rows) {
  const std::size_t count = some_rows.count * cuts_.row_length;
  const std::size_t item = item_size(dtype());
  // In async mode, another kind may have taken over in the middle of a push.
  if (count == 0 || update.rule.kind != kind_ || update.rule.states() >= arrays_.size()) return;
  Update::Arrays at{};
  for (std::size_t i = 0; i < arrays_.size(); ++i)
    at[i] = arrays_[i].view().data() + (some_rows.first - rows_.first) * cuts_.row_length * item;
  if (kind_ == Kind::kReplace) {
    std::copy_n(gradient, count * item, at[0]);
  } else if (is_floating(dtype())) {
    update.apply(dtype(), gradient, at, count);
  } else {
    add_values(dtype(), at[0], gradient, count);
  }
}

bool Shard::update_piece(const Update& update, std::size_t piece,
                         std::span<const Gradient* const> parts) {
  const DefaultFloatMode float_mode;
  const Range range = cuts_.rows_of({piece, 1});
  std::vector<Operand> inputs;
  std::deque<Array> spread;
  for (const Gradient* part : parts) {
    if (part->form == Form::kPiece) {
      inputs.push_back(part->piece);
      continue;
    }
    const TensorView& dense = spread.emplace_back(zeros(range.count)).view();
    const Range places = places_in(part->rows, range);
    for (std::size_t i = places.first; i < places.first + places.count; ++i) {
      std::copy_n(part->values->view().data() + i * row_size(), row_size(),
                  dense.data() + (part->rows[i] - range.first) * row_size());
    }
    inputs.push_back(Operand::dense(dense));
  }
  const TensorView sum = scratch(piece, dtype());
  run({.count = sum.count(), .inputs = inputs, .decoded = Operand::dense(sum)});
  if (!all_finite(sum)) return false;
  last_pulled_.reset();
  apply(update, sum.data(), range);
  return true;
}

bool Shard::update_rows(const Update& update, std::span<const Gradient* const> parts) {
  const DefaultFloatMode float_mode;
  std::vector<std::int64_t> rows;
  for (const Gradient* part : parts) {
    const auto middle = rows.insert(rows.end(), part->rows.begin(), part->rows.end());
    std::inplace_merge(rows.begin(), middle, rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  }
  const Array sums = zeros(rows.size());
  const std::size_t size = row_size();
  std::byte* const sum = sums.view().data();
  for (const Gradient* part : parts) {
    for (std::size_t i = 0, place = 0; i < part->rows.size(); ++i) {
      while (rows[place] != part->rows[i]) ++place;
      add_values(dtype(), sum + place * size, part->values->view().data() + i * size,
                 cuts_.row_length);
    }
  }
  last_pulled_.reset();
  const bool finite = all_finite(sums.view());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::size_t ahead = rows[std::min(i + kRowsAhead, rows.size() - 1)] - rows_.first;
    for (const Array& array : arrays_) {
      for (std::size_t at = 0; at < std::min<std::size_t>(size, 512); at += 64)
        hwy::Prefetch(array.view().data() + ahead * size + at);
    }
    if (finite || all_finite(cuts_.view(sums.view(), {i, 1})))
      apply(update, sum + i * size, {static_cast<std::size_t>(rows[i]), 1});
  }
  return finite;
}

Message Shard::pull_piece(int worker, const PullTag& tag, const Codec& codec) {
  const TensorView values = piece_of(arrays_[0], tag.piece);
  if (codec.exact()) {
    if (!codec.packed() && last_pulled_ && last_pulled_->first == tag.piece)
      return {{}, last_pulled_->second};
    const TensorView narrow = dtype() == cuts_.dtype ? values : scratch(tag.piece, cuts_.dtype);
    if (dtype() != cuts_.dtype) copy_values(narrow, values);
    const Buffer body = encoded(narrow, codec);
    last_pulled_ = {tag.piece, body};
    return {{}, body};
  }
  const std::pair place{worker, tag.piece};
  if (!copies_.contains(place)) copies_.emplace(place, Copy{{dtype(), values.shape(), {}}});
  auto& [copy, differences] = copies_.at(place);
  const TensorView difference = scratch(tag.piece, dtype());
  weighted_sum(difference, {{values}, {copy.view(), -1}});
  // From zeros, a coarse codec would take many pulls to come near.
  const bool whole = differences == 0 && consensus_rate(codec, values.shape()) < 1;
  const std::uint64_t seed = random_word(random_word(tag.seed, tag.piece), differences);
  Buffer body = encoded(difference, whole ? Codec() : codec, seed);
  decode(body.bytes(), difference);
  if (!all_finite(difference)) {  // The worker too then begins anew.
    copies_.erase(place);
    return {{}, encoded(values, {})};
  }
  weighted_sum(copy.view(), {{copy.view()}, {difference}});
  return {ByteWriter().put(differences++).take(), body};
}

void Shard::set_copy(int worker, const PullTag& tag, const Buffer& body) {
  Copy copy{zeros(cuts_.rows_of({tag.piece, 1}).count), tag.copy};
  if (tag.copy != 0) decode_into(body.bytes(), copy.values.view());
  copies_.insert_or_assign({worker, tag.piece}, std::move(copy));
}

Message Shard::pull_rows(const std::vector<std::int64_t>& rows, const Codec& codec,
                         std::uint64_t seed) {
  Array values = zeros(rows.size());
  const std::size_t size = row_size();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    std::copy_n(arrays_[0].view().data() + (rows[i] - rows_.first) * size, size,
                values.view().data() + i * size);
  }
  if (dtype() != cuts_.dtype) {
    const Array master = std::exchange(values, Array(cuts_.dtype, values.view().shape(), {}));
    copy_values(values.view(), master.view());
  }
  ByteWriter writer;
  put_rows(writer, cuts_, sections_, {rows, values.view()}, codec, seed);
  return {{}, body_of(writer.bytes())};
}

void Shard::fill(std::size_t piece, std::uint64_t seed, double deviation) {
  const TensorView values = piece_of(arrays_[0], piece);
  std::vector<float> draws(round_up(values.count(), 2));
  for (std::size_t i = 0; i < draws.size(); i += 2)
    std::tie(draws[i], draws[i + 1]) = normal_pair(random_word(random_word(seed, piece), i));
  const TensorView rounded = scratch(piece, cuts_.dtype);
  weighted_sum(rounded, {{{draws.data(), DType::kFloat32, values.shape()}, deviation}});
  copy_values(values, rounded);
}

Message Shard::read(std::size_t piece) const {
  const std::size_t size = piece_of(arrays_[0], piece).size_bytes();
  const Buffer body = Service::allocate(size * arrays_.size());
  for (std::size_t i = 0; i < arrays_.size(); ++i)
    std::copy_n(piece_of(arrays_[i], piece).data(), size, body.data() + i * size);
  const Saved saved{static_cast<std::uint64_t>(kind_), arrays_.size() - 1, steps_};
  return {ByteWriter().put(saved).take(), body};
}

void Shard::write(std::size_t piece, const Saved& saved, const Buffer& body) {
  const std::size_t size = piece_of(arrays_[0], piece).size_bytes();
  if (!saved.fits(size, body.size())) throw DecodeError("the values do not fit their key");
  keep_states(static_cast<Kind>(saved.kind), saved.states);
  steps_ = saved.steps;
  last_pulled_.reset();
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    std::byte* const place = piece_of(arrays_[i], piece).data();
    i <= saved.states ? std::copy_n(body.data() + i * size, size, place)
                      : std::fill_n(place, size, std::byte{0});
  }
}

}  // namespace thinwire::kv
