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

constexpr std::size_t kPrefetchDistance = 8;

// Returns two standard normal values, by the Box-Muller transform.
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

Shard::Shard(Partitioning layout, Range sections)
    : layout_(std::move(layout)),
      sections_(sections),
      pieces_(layout_.pieces_of(sections)),
      rows_(layout_.rows_of(pieces_)),
      arrays_{Array(accumulator_dtype(layout_.dtype), layout_.shape_of(rows_.count), {})} {}

std::size_t Shard::checked_piece(std::uint64_t piece) const {
  if (piece - pieces_.first >= pieces_.count) throw DecodeError("another server has that piece");
  return piece;
}

TensorView Shard::piece_of(const Array& array, std::size_t piece) const {
  return layout_.piece(array.view(), piece, rows_.first);
}

// All shards on a thread share one scratch buffer, so that it stays in the cache.
TensorView Shard::scratch(std::size_t piece, DType dtype) const {
  thread_local std::vector<double> buffer;
  const Shape shape = layout_.shape_of(layout_.rows_of({piece, 1}).count);
  buffer.resize(std::max(buffer.size(), count_of(shape)));
  return {buffer.data(), dtype, shape};
}

Gradient Shard::read_gradient(const PushHeader& header, const Buffer& payload) const {
  Gradient gradient{header.form, payload, header.needs_optimizer != 0};
  ByteReader reader(payload.bytes(), "push");
  if (header.form > GradientForm::kNonFinite) reader.fail("its form is unknown");
  const auto check_dtype = [&](std::uint64_t number) {
    const auto sent = static_cast<DType>(number);
    if (number >= kDTypeCount || (sent != dtype() && !(is_floating(sent) && is_floating(dtype()))))
      reader.fail("its dtype does not fit its key");
    return sent;
  };
  std::optional<TensorView> raw;
  const auto read_raw = [&](const Shape& shape) {
    if (header.raw_dtype != PushHeader::kEncoded)
      raw = raw_view(reader.rest(), check_dtype(header.raw_dtype), shape);
  };
  if (header.form == GradientForm::kRows) {
    gradient.rows = get_row_numbers(reader, rows_);
    const std::size_t count = gradient.rows.size();
    read_raw(layout_.shape_of(count));
    if (!raw || raw->dtype() != dtype() || !raw->contiguous()) {
      const TensorView& converted = gradient.decoded.emplace(zeros(count)).view();
      raw ? copy_values(converted, *raw) : get_rows(reader, layout_, converted, count);
      raw = converted;
    }
    gradient.values = raw->data();
  }
  if (header.form != GradientForm::kPiece) return gradient;

  const TensorView target = piece_of(arrays_[0], checked_piece(header.piece));
  read_raw(target.shape());
  if (raw) {
    gradient.piece = Operand::encoded({}, raw->dtype(), target.count(), raw->data(), {});
    return gradient;
  }
  const Envelope envelope = Envelope::open(payload.bytes());
  const auto& [sent, shape, codec, seed] = envelope.info;
  check_dtype(static_cast<std::uint64_t>(sent));
  if (shape != target.shape()) reader.fail("its shape does not fit its key");
  // A custom codec may fail, which it must not do in the middle of an update.
  if (codec.low_rank() != nullptr || codec.custom() != nullptr) {
    decode(payload.bytes(), gradient.decoded.emplace(sent, shape, Place()).view());
    gradient.piece = Operand::dense(gradient.decoded->view());
    return gradient;
  }
  envelope.verify(payload.bytes());
  gradient.codec = codec;
  gradient.piece = envelope.operand(payload.bytes());
  return gradient;
}

void Shard::prepare_state(OptimizerKind kind, std::size_t count) {
  if (std::exchange(kind_, kind) != kind) {
    arrays_.erase(arrays_.begin() + 1, arrays_.end());
    steps_ = 0;
  }
  while (arrays_.size() <= count) arrays_.push_back(zeros(rows_.count));
}

Update Shard::begin_update(UpdateRule rule) {
  if (!is_floating(dtype()) && rule.kind != OptimizerKind::kReplace) rule = UpdateRule({"add"});
  const bool fresh = rule.kind != kind_ || arrays_.size() == 1;
  prepare_state(rule.kind, rule.state_count());
  return {rule, ++steps_, fresh};
}

void Shard::apply(const Update& update, const std::byte* gradient, Range row_range) {
  const std::size_t count = row_range.count * layout_.row_length;
  const std::size_t item = item_size(dtype());
  // State of another kind may have been loaded in the middle of a round.
  if (count == 0 || update.rule.kind != kind_ || update.rule.state_count() >= arrays_.size())
    return;
  preserve(row_range);
  Update::Arrays at{};
  for (std::size_t i = 0; i < arrays_.size(); ++i)
    at[i] = arrays_[i].view().data() + (row_range.first - rows_.first) * layout_.row_length * item;
  if (kind_ == OptimizerKind::kReplace) {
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
  const Range range = layout_.rows_of({piece, 1});
  std::vector<Operand> inputs;
  std::deque<Array> densified;
  for (const Gradient* part : parts) {
    if (part->form == GradientForm::kPiece) {
      inputs.push_back(part->piece);
      continue;
    }
    const TensorView& dense = densified.emplace_back(zeros(range.count)).view();
    const Range indices = indices_in(part->rows, range);
    for (std::size_t i = indices.first; i < indices.first + indices.count; ++i) {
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

void Shard::prefetch_row(std::int64_t row, std::size_t arrays) const {
  for (const Array& array : std::span(arrays_).first(arrays)) {
    const std::byte* const start = array.view().data() + (row - rows_.first) * row_size();
    for (std::size_t at = 0; at < std::min<std::size_t>(row_size(), 512); at += 64)
      hwy::Prefetch(start + at);
  }
}

// Merges the parts' sorted rows. A row that only one part contains is applied without a copy.
void Shard::update_rows(const Update& update, std::span<const Gradient* const> parts) {
  constexpr std::int64_t kNone = INT64_MAX;
  const DefaultFloatMode float_mode;
  const Array sum = zeros(1);
  std::byte* const total = sum.view().data();
  std::vector<std::size_t> cursors(parts.size());
  const auto next_of = [&](std::size_t part, std::size_t ahead = 0) {
    const std::vector<std::int64_t>& rows = parts[part]->rows;
    return cursors[part] + ahead < rows.size() ? rows[cursors[part] + ahead] : kNone;
  };
  last_pulled_.reset();
  for (;;) {
    std::int64_t row = kNone;
    for (std::size_t part = 0; part < parts.size(); ++part) row = std::min(row, next_of(part));
    if (row == kNone) return;
    const std::byte* gradient = nullptr;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      if (next_of(part) != row) continue;
      if (const std::int64_t upcoming = next_of(part, kPrefetchDistance); upcoming != kNone)
        prefetch_row(upcoming, arrays_.size());
      const std::byte* const values = parts[part]->values + cursors[part]++ * row_size();
      if (gradient != nullptr && gradient != total) std::copy_n(gradient, row_size(), total);
      if (gradient != nullptr) add_values(dtype(), total, values, layout_.row_length);
      gradient = gradient == nullptr ? values : total;
    }
    if (gradient == total) saturate(sum.view());
    apply(update, gradient, {static_cast<std::size_t>(row), 1});
  }
}

Message Shard::pull_piece(int worker, const PullHeader& header, const Codec& codec) {
  const TensorView values = piece_of(arrays_[0], header.piece);
  if (codec.exact()) {
    if (!codec.packed() && last_pulled_ && last_pulled_->first == header.piece)
      return {{}, last_pulled_->second};
    const TensorView narrow =
        dtype() == layout_.dtype ? values : scratch(header.piece, layout_.dtype);
    if (dtype() != layout_.dtype) copy_values(narrow, values);
    if (codec.packed()) return {{}, encoded(narrow, codec)};
    last_pulled_ = {header.piece, raw_payload(narrow)};
    return {{}, last_pulled_->second};
  }
  const std::pair encoder_key{header.piece, worker};
  if (!delta_encoders_.contains(encoder_key))
    delta_encoders_.emplace(encoder_key, DeltaEncoder{{{dtype(), values.shape(), {}}}});
  auto& [coder, outdated] = delta_encoders_.at(encoder_key);
  const std::uint64_t index = coder.count;
  // From zeros or unrelated values, a coarse codec would need many pulls to converge.
  const bool send_exact =
      std::exchange(outdated, false) || (index == 0 && consensus_rate(codec, values.shape()) < 1);
  const Codec used_codec = send_exact ? Codec() : codec;
  const std::uint64_t seed = random_word(random_word(header.seed, header.piece), index);
  const Buffer buffer = RpcService::allocate(encoded_size(dtype(), values.shape(), used_codec));
  const auto message = coder.encode({values}, used_codec, seed, scratch(header.piece, dtype()),
                                    {buffer.data(), buffer.size()});
  if (message) return {serialize(index), buffer.first(message->size())};
  delta_encoders_.erase(encoder_key);  // The values are not finite, so both ends restart.
  return {{}, encoded(values, {})};
}

void Shard::reset_delta_encoder(int worker, const PullHeader& header, const Buffer& payload) {
  const DeltaCoder coder{zeros(layout_.rows_of({header.piece, 1}).count), header.delta_count};
  if (header.delta_count != 0) decode_into(payload.bytes(), coder.reference.view());
  delta_encoders_.insert_or_assign({header.piece, worker}, DeltaEncoder{coder});
}

Message Shard::pull_rows(const std::vector<std::int64_t>& rows, const Codec& codec,
                         std::uint64_t seed) {
  Buffer gathered = RpcService::allocate(rows.size() * row_size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + kPrefetchDistance < rows.size()) prefetch_row(rows[i + kPrefetchDistance], 1);
    std::copy_n(arrays_[0].view().data() + (rows[i] - rows_.first) * row_size(), row_size(),
                gathered.data() + i * row_size());
  }
  const Shape shape = layout_.shape_of(rows.size());
  if (dtype() != layout_.dtype) {
    const Buffer master =
        std::exchange(gathered, RpcService::allocate(count_of(shape) * item_size(layout_.dtype)));
    copy_values({gathered.data(), layout_.dtype, shape}, {master.data(), dtype(), shape});
  }
  if (is_raw(codec)) return {{}, gathered};
  ByteWriter writer;
  put_rows(writer, layout_, sections_, {rows, {gathered.data(), layout_.dtype, shape}}, codec,
           seed);
  return {{}, make_payload(writer.bytes())};
}

void Shard::fill(std::size_t piece, std::uint64_t seed, double deviation) {
  if (piece == pieces_.first) arrays_[0].ask_for_huge_pages();
  const TensorView values = piece_of(arrays_[0], piece);
  std::vector<float> draws(round_up(values.count(), 2));
  for (std::size_t i = 0; i < draws.size(); i += 2)
    std::tie(draws[i], draws[i + 1]) = normal_pair(random_word(random_word(seed, piece), i));
  const TensorView rounded = scratch(piece, layout_.dtype);
  weighted_sum(rounded, {{{draws.data(), DType::kFloat32, values.shape()}, deviation}});
  copy_values(values, rounded);
}

void Shard::write(std::size_t piece, const StateInfo& state_info, Contents contents,
                  const Buffer& payload) {
  const std::size_t size = array_size(layout_, piece);
  const bool patches = contents == Contents::kPatch;
  if (!state_info.fits(size, payload.size(), contents) || (patches && !is_floating(dtype())))
    throw DecodeError("the values do not fit their key");
  if (piece == pieces_.first) arrays_[0].ask_for_huge_pages();
  preserve(layout_.rows_of({piece, 1}));
  last_pulled_.reset();
  if (patches) {
    const auto copy = dtype() == DType::kFloat64 ? copy_unless_nan<double> : copy_unless_nan<float>;
    return copy(payload.data(), piece_of(arrays_[0], piece));
  }
  if (contents != Contents::kValue) {
    prepare_state(static_cast<OptimizerKind>(state_info.kind), state_info.state_count);
    arrays_.erase(arrays_.begin() + 1 + state_info.state_count, arrays_.end());
    steps_ = state_info.steps;
  }
  const auto [first, count] = state_info.arrays(contents);
  for (std::size_t i = 0; i < count; ++i)
    std::copy_n(payload.data() + i * size, size, piece_of(arrays_[first + i], piece).data());

  if (contents != Contents::kValue) return;
  for (auto encoder = delta_encoders_.lower_bound({piece, 0});
       encoder != delta_encoders_.end() && encoder->first.first == piece; ++encoder)
    encoder->second.outdated = true;
}

void Shard::preserve(Range row_range) {
  for (auto& [id, snapshot] : snapshots_) snapshot.preserve(row_range);
}

void Shard::take_snapshot(SnapshotId id, Contents contents) {
  const StateInfo state_info{static_cast<std::uint64_t>(kind_), arrays_.size() - 1, steps_};
  const auto [first, count] = state_info.arrays(contents);
  const auto chosen = std::span(arrays_).subspan(first, count);
  snapshots_.try_emplace(id, layout_, pieces_, std::vector(chosen.begin(), chosen.end()),
                         state_info);
}

Message Shard::read(SnapshotId id, std::size_t piece) {
  const auto found = snapshots_.find(id);
  if (found == snapshots_.end()) throw DecodeError("it has taken no such snapshot");
  Message response = found->second.take(piece);
  if (found->second.exhausted()) snapshots_.erase(found);
  return response;
}

void Shard::drop_snapshots_of(int worker) {
  std::erase_if(snapshots_, [worker](const auto& entry) { return entry.first.first == worker; });
}

}  // namespace thinwire::kv
