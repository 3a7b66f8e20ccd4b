#include "store/shard.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <numbers>

#include "codec/envelope.h"
#include "codec/simd.h"
#include "core/float_mode.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "thinwire/gossip/gossip.h"

namespace thinwire::kv {
namespace {

constexpr std::size_t kRowsAhead = 8;

// Box and Muller's transform.
std::pair<float, float> normal_pair(std::uint64_t word) {
  const float radius = std::sqrt(-2 * std::log(static_cast<float>((word >> 32) + 1) * 0x1p-32F));
  const float angle = static_cast<float>(word & 0xffffff) * 0x1p-23F * std::numbers::pi_v<float>;
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

template <class Float>
void copy_unless_nan(const std::byte* from, const TensorView& to) {
  for (std::size_t at = 0; at < to.size_bytes(); at += sizeof(Float)) {
    if (!std::isnan(load<Float>(from + at))) std::copy_n(from + at, sizeof(Float), to.data() + at);
  }
}

template <class Float>
void saturate_as(const TensorView& sum) {
  constexpr Float kMax = std::numeric_limits<float>::max();
  for (Float& value : std::span(reinterpret_cast<Float*>(sum.data()), sum.count()))
    value = std::isnan(value) ? 0 : std::clamp(value, -kMax, kMax);
}

// Workers push only gradients that can be added up, but rounding can still carry a sum over the
// limit. Other pieces may be updated by then, so it is too late to skip the push.
void saturate(const TensorView& sum) {
  if (all_finite(sum)) return;
  sum.dtype() == DType::kFloat64 ? saturate_as<double>(sum) : saturate_as<float>(sum);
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
  Gradient gradient{tag.form, body, tag.needs_optimizer != 0};
  ByteReader reader(body.bytes(), "push");
  if (tag.form > Form::kSpoilt) reader.fail("its form is unknown");
  const auto check_dtype = [&](std::uint64_t number) {
    const auto sent = static_cast<DType>(number);
    if (number >= kDTypeCount || (sent != dtype() && !(is_floating(sent) && is_floating(dtype()))))
      reader.fail("its dtype does not fit its key");
    return sent;
  };
  std::optional<TensorView> plain;
  const auto take_plain = [&](const Shape& shape) {
    if (tag.plain != PushTag::kEncoded)
      plain = plain_view(reader.rest(), check_dtype(tag.plain), shape);
  };
  if (tag.form == Form::kRows) {
    gradient.rows = get_row_numbers(reader, rows_);
    const std::size_t count = gradient.rows.size();
    take_plain(cuts_.shape_of(count));
    if (!plain || plain->dtype() != dtype() || !plain->contiguous()) {
      const TensorView& own = gradient.decoded.emplace(zeros(count)).view();
      plain ? copy_values(own, *plain) : get_rows(reader, cuts_, own, count);
      plain = own;
    }
    gradient.values = plain->data();
  }
  if (tag.form != Form::kPiece) return gradient;

  const TensorView like = piece_of(arrays_[0], checked(tag.piece));
  take_plain(like.shape());
  if (plain) {
    gradient.piece = Operand::encoded({}, plain->dtype(), like.count(), plain->data(), {});
    return gradient;
  }
  const Envelope envelope = Envelope::open(body.bytes());
  const auto& [sent, shape, codec, seed] = envelope.info;
  check_dtype(static_cast<std::uint64_t>(sent));
  if (shape != like.shape()) reader.fail("its shape does not fit its key");
  if (codec.low_rank() != nullptr) {
    decode(body.bytes(), gradient.decoded.emplace(sent, shape, Place()).view());
    gradient.piece = Operand::dense(gradient.decoded->view());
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
  // State of another kind may have been loaded in the middle of a round.
  if (count == 0 || update.rule.kind != kind_ || update.rule.states() >= arrays_.size()) return;
  preserve(some_rows);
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

void Shard::update_piece(const Update& update, std::size_t piece,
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
      std::copy_n(part->values + i * row_size(), row_size(),
                  dense.data() + (part->rows[i] - range.first) * row_size());
    }
    inputs.push_back(Operand::dense(dense));
  }
  const TensorView sum = scratch(piece, dtype());
  run({.count = sum.count(), .inputs = inputs, .decoded = Operand::dense(sum)});
  saturate(sum);
  last_pulled_.reset();
  apply(update, sum.data(), range);
}

void Shard::fetch_row(std::int64_t row, std::size_t arrays) const {
  for (const Array& array : std::span(arrays_).first(arrays)) {
    const std::byte* const start = array.view().data() + (row - rows_.first) * row_size();
    for (std::size_t at = 0; at < std::min<std::size_t>(row_size(), 512); at += 64)
      hwy::Prefetch(start + at);
  }
}

// A merge of the parts' rows. One that a single part has is used where it lies.
void Shard::update_rows(const Update& update, std::span<const Gradient* const> parts) {
  constexpr std::int64_t kNone = INT64_MAX;
  const DefaultFloatMode float_mode;
  const Array sum = zeros(1);
  std::byte* const total = sum.view().data();
  std::vector<std::size_t> places(parts.size());
  const auto next_of = [&](std::size_t part, std::size_t ahead = 0) {
    const std::vector<std::int64_t>& rows = parts[part]->rows;
    return places[part] + ahead < rows.size() ? rows[places[part] + ahead] : kNone;
  };
  last_pulled_.reset();
  for (;;) {
    std::int64_t row = kNone;
    for (std::size_t part = 0; part < parts.size(); ++part) row = std::min(row, next_of(part));
    if (row == kNone) return;
    const std::byte* gradient = nullptr;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      if (next_of(part) != row) continue;
      if (const std::int64_t soon = next_of(part, kRowsAhead); soon != kNone)
        fetch_row(soon, arrays_.size());
      const std::byte* const values = parts[part]->values + places[part]++ * row_size();
      if (gradient != nullptr && gradient != total) std::copy_n(gradient, row_size(), total);
      if (gradient != nullptr) add_values(dtype(), total, values, cuts_.row_length);
      gradient = gradient == nullptr ? values : total;
    }
    if (gradient == total) saturate(sum.view());
    apply(update, gradient, {static_cast<std::size_t>(row), 1});
  }
}

Message Shard::pull_piece(int worker, const PullTag& tag, const Codec& codec) {
  const TensorView values = piece_of(arrays_[0], tag.piece);
  if (codec.exact()) {
    if (!codec.packed() && last_pulled_ && last_pulled_->first == tag.piece)
      return {{}, last_pulled_->second};
    const TensorView narrow = dtype() == cuts_.dtype ? values : scratch(tag.piece, cuts_.dtype);
    if (dtype() != cuts_.dtype) copy_values(narrow, values);
    if (codec.packed()) return {{}, encoded(narrow, codec)};
    last_pulled_ = {tag.piece, plain_body(narrow)};
    return {{}, last_pulled_->second};
  }
  const std::pair place{tag.piece, worker};
  if (!copies_.contains(place)) copies_.emplace(place, Copy{{{dtype(), values.shape(), {}}}});
  auto& [coder, outdated] = copies_.at(place);
  const std::uint64_t index = coder.count;
  // From zeros or unrelated values, a coarse codec would take many pulls to come near.
  const bool whole =
      std::exchange(outdated, false) || (index == 0 && consensus_rate(codec, values.shape()) < 1);
  const Codec used = whole ? Codec() : codec;
  const std::uint64_t seed = random_word(random_word(tag.seed, tag.piece), index);
  const Buffer room = RpcService::allocate(encoded_size(dtype(), values.shape(), used));
  const auto message =
      coder.encode({values}, used, seed, scratch(tag.piece, dtype()), {room.data(), room.size()});
  if (message) return {serialize(index), room.first(message->size())};
  copies_.erase(place);  // The values are not finite, so both ends start again.
  return {{}, encoded(values, {})};
}

void Shard::set_copy(int worker, const PullTag& tag, const Buffer& body) {
  const DeltaCoder coder{zeros(cuts_.rows_of({tag.piece, 1}).count), tag.copy};
  if (tag.copy != 0) decode_into(body.bytes(), coder.reference.view());
  copies_.insert_or_assign({tag.piece, worker}, Copy{coder});
}

Message Shard::pull_rows(const std::vector<std::int64_t>& rows, const Codec& codec,
                         std::uint64_t seed) {
  Buffer gathered = RpcService::allocate(rows.size() * row_size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + kRowsAhead < rows.size()) fetch_row(rows[i + kRowsAhead], 1);
    std::copy_n(arrays_[0].view().data() + (rows[i] - rows_.first) * row_size(), row_size(),
                gathered.data() + i * row_size());
  }
  const Shape shape = cuts_.shape_of(rows.size());
  if (dtype() != cuts_.dtype) {
    const Buffer master =
        std::exchange(gathered, RpcService::allocate(count_of(shape) * item_size(cuts_.dtype)));
    copy_values({gathered.data(), cuts_.dtype, shape}, {master.data(), dtype(), shape});
  }
  if (is_plain(codec)) return {{}, gathered};
  ByteWriter writer;
  put_rows(writer, cuts_, sections_, {rows, {gathered.data(), cuts_.dtype, shape}}, codec, seed);
  return {{}, body_of(writer.bytes())};
}

void Shard::fill(std::size_t piece, std::uint64_t seed, double deviation) {
  if (piece == pieces_.first) arrays_[0].ask_for_huge_pages();
  const TensorView values = piece_of(arrays_[0], piece);
  std::vector<float> draws(round_up(values.count(), 2));
  for (std::size_t i = 0; i < draws.size(); i += 2)
    std::tie(draws[i], draws[i + 1]) = normal_pair(random_word(random_word(seed, piece), i));
  const TensorView rounded = scratch(piece, cuts_.dtype);
  weighted_sum(rounded, {{{draws.data(), DType::kFloat32, values.shape()}, deviation}});
  copy_values(values, rounded);
}

void Shard::write(std::size_t piece, const Saved& saved, Contents contents, const Buffer& body) {
  const std::size_t size = array_size(cuts_, piece);
  const bool patches = contents == Contents::kPatch;
  if (!saved.fits(size, body.size(), contents) || (patches && !is_floating(dtype())))
    throw DecodeError("the values do not fit their key");
  if (piece == pieces_.first) arrays_[0].ask_for_huge_pages();
  preserve(cuts_.rows_of({piece, 1}));
  last_pulled_.reset();
  if (patches) {
    const auto copy = dtype() == DType::kFloat64 ? copy_unless_nan<double> : copy_unless_nan<float>;
    return copy(body.data(), piece_of(arrays_[0], piece));
  }
  if (contents != Contents::kValue) {
    keep_states(static_cast<Kind>(saved.kind), saved.states);
    arrays_.erase(arrays_.begin() + 1 + saved.states, arrays_.end());
    steps_ = saved.steps;
  }
  const auto [first, count] = saved.arrays(contents);
  for (std::size_t i = 0; i < count; ++i)
    std::copy_n(body.data() + i * size, size, piece_of(arrays_[first + i], piece).data());

  if (contents != Contents::kValue) return;
  for (auto copy = copies_.lower_bound({piece, 0});
       copy != copies_.end() && copy->first.first == piece; ++copy)
    copy->second.outdated = true;
}

void Shard::preserve(Range some_rows) {
  for (auto& [id, snapshot] : snapshots_) snapshot.preserve(some_rows);
}

void Shard::take_snapshot(SnapshotId id, Contents contents) {
  const Saved saved{static_cast<std::uint64_t>(kind_), arrays_.size() - 1, steps_};
  const auto [first, count] = saved.arrays(contents);
  const auto chosen = std::span(arrays_).subspan(first, count);
  snapshots_.try_emplace(id, cuts_, pieces_, std::vector(chosen.begin(), chosen.end()), saved);
}

Message Shard::read(SnapshotId id, std::size_t piece) {
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) throw DecodeError("it has taken no such snapshot");
  Message answer = found->second.take(piece);
  if (found->second.exhausted()) snapshots_.erase(found);
  return answer;
}

void Shard::drop_snapshots_of(int worker) {
  std::erase_if(snapshots_, [worker](const auto& entry) { return entry.first.first == worker; });
}

}  // namespace thinwire::kv
