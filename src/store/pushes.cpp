// A push is encoded on the caller's thread, so that its tensors are free when it returns.
//
// Servers apply a push piece by piece, and cannot take a piece back. So each worker decides before
// it sends anything whether its gradient could make the sum overflow, and if so tells all of the
// key's servers to skip the update.

#include <algorithm>

#include "core/random.h"
#include "core/require.h"
#include "store/overflow.h"
#include "store/store_state.h"
#include "thinwire/codec/encode.h"

namespace thinwire {
namespace {

using kv::Entry;
using kv::Form;
using kv::kCodecHeadroom;
using kv::Share;

enum class Magnitude : std::uint8_t { kSafe, kCheckDecoded, kOverflows };

Magnitude magnitude_of(const TensorView& x, const Codec& codec, int summands) {
  if (all_finite(x, summands * (codec.exact() ? 1 : kCodecHeadroom))) return Magnitude::kSafe;
  return all_finite(x, summands) ? Magnitude::kCheckDecoded : Magnitude::kOverflows;
}

std::string stream_of(const Entry& entry, std::size_t piece) {
  return cat(entry.key, " piece ", piece);
}

// Feedback adds the residual to the gradient, so a large one can make a small push overflow.
bool has_large_residual(const Entry& entry, int summands) {
  for (std::size_t piece = 0; piece < entry.cuts.pieces; ++piece) {
    const std::vector<float> residual = entry.streams.residual(stream_of(entry, piece));
    if (!all_finite(residual, summands * kCodecHeadroom)) return true;
  }
  return false;
}

Buffer encode_piece(Entry& entry, const TensorView& x, std::size_t piece, const Codec& codec) {
  const TensorView values = entry.cuts.piece(x, piece);
  if (kv::is_plain(codec)) return kv::plain_body(values);
  const Buffer room = RpcService::allocate(encoded_size(x.dtype(), values.shape(), codec));
  const auto used = encode_next(values, codec, {room.data(), room.size()}, entry.streams,
                                stream_of(entry, piece));
  return room.first(used.size());
}

// A trial of the codec, which leaves its state as it was.
bool overflows_when_decoded(Entry& entry, const TensorView& x, const Codec& codec, int summands) {
  const Streams::Mark mark = entry.streams.mark();
  bool finite = true;
  for (std::size_t piece = 0; finite && piece < entry.cuts.pieces; ++piece) {
    const Array decoded(wide(x.dtype()), entry.cuts.piece(x, piece).shape(), {});
    decode(encode_piece(entry, x, piece, codec).bytes(), decoded.view());
    finite = all_finite(decoded.view(), summands);
  }
  entry.streams.rewind(mark);
  return !finite;
}

std::uint64_t plain_tag(const TensorView& x, const Codec& codec) {
  return kv::is_plain(codec) ? static_cast<std::uint64_t>(x.dtype()) : kv::PushTag::kEncoded;
}

// Their sum, where the first lies.
Array sum_of(const std::vector<TensorView>& gradients, DType dtype) {
  const TensorView& first = gradients[0];
  Array sum(dtype, first.shape(), first.place());
  std::vector<Array> brought;
  std::vector<Summand> terms;
  brought.reserve(gradients.size());
  for (const TensorView& gradient : gradients) {
    const Place place = gradient.place();
    const bool near = place.device == first.place().device && place.stream == first.place().stream;
    if (!near) {
      const Array on_host(gradient.dtype(), first.shape(), {});
      copy_values(on_host.view(), gradient);
      copy_values(brought.emplace_back(gradient.dtype(), first.shape(), first.place()).view(),
                  on_host.view());
    }
    terms.push_back({near ? gradient : brought.back().view()});
  }
  weighted_sum(sum.view(), terms);
  return sum;
}

// Rows in ascending order, each once.
struct Merged {
  std::vector<std::int64_t> rows;
  TensorView values;  // A plain array on the host.
  std::optional<Array> own;
};

// Those that repeat are added in the order given.
Merged merge(const kv::Cuts& cuts, std::span<const std::int64_t> rows, const TensorView& values) {
  std::vector<std::pair<std::int64_t, std::size_t>> order(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) order[i] = {rows[i], i};
  if (!std::is_sorted(order.begin(), order.end())) std::sort(order.begin(), order.end());
  std::vector<std::int64_t> distinct;
  for (const auto& [row, place] : order) {
    if (distinct.empty() || distinct.back() != row) distinct.push_back(row);
  }
  const DType dtype = distinct.size() == rows.size() ? cuts.dtype : wide(cuts.dtype);
  // A finer gradient is not rounded to a 16-bit key's dtype.
  const DType kept = values.dtype() == cuts.dtype ? dtype : wide(cuts.dtype);
  std::optional<Array> plain;
  if (!values.contiguous() || !values.place().on_host() || values.dtype() != kept)
    copy_values(plain.emplace(kept, values.shape(), Place()).view(), values);
  const TensorView& source = plain ? plain->view() : values;

  if (std::equal(distinct.begin(), distinct.end(), rows.begin(), rows.end()))
    return {std::move(distinct), cuts.view(source, {0, rows.size()}), plain};
  const Array sums(kept, cuts.shape_of(distinct.size()), {});
  const std::size_t size = cuts.row_length * item_size(kept);
  for (std::size_t i = 0, target = 0; i < order.size(); ++i) {
    const std::byte* const row = source.data() + order[i].second * size;
    if (i > 0 && order[i].first == order[i - 1].first) {
      add_values(kept, sums.view().data() + (target - 1) * size, row, cuts.row_length);
    } else {
      std::copy_n(row, size, sums.view().data() + target++ * size);
    }
  }
  return {std::move(distinct), sums.view(), sums};
}

}  // namespace

std::unique_lock<std::mutex> ParameterStore::State::lock_for_push(const StoreKey& key,
                                                                  std::optional<std::int64_t> step,
                                                                  bool has_feedback,
                                                                  const Waiter& waiter) {
  for (;;) {
    auto held = lock();
    const std::optional<Future> earlier = entry(key).blocking_push(has_feedback);
    if (!earlier || entry(key).repeated_push(step)) return held;
    held.unlock();
    or_wait(waiter)(*earlier);
  }
}

Push ParameterStore::State::push(
    Entry& entry, const KeyOptions& given,
    const std::function<void(const std::function<void(int, kv::PushTag, Buffer)>&)>& make) {
  const auto skipped = std::make_shared<std::atomic<bool>>(false);
  const auto no_gradient = std::make_shared<std::atomic<bool>>(false);
  const auto on_answer = [skipped, no_gradient](const kv::Message& answer) {
    if (answer.header.empty()) return;
    const auto verdict = static_cast<kv::Verdict>(answer.header[0]);
    require(verdict != kv::Verdict::kNoOptimizer,
            "a push in async mode, or of an embedding, needs an optimizer: set one first");
    if (verdict == kv::Verdict::kSkipped) *skipped = true;
    if (verdict == kv::Verdict::kNoGradient) *no_gradient = true;
  };
  const int priority = entry.priority_for(given.priority);
  const kv::Call call = begin("push", entry.key);
  call.post([servers = options.servers, interval = group->options.timeout / 4](
                kv::Client& own, auto /*number*/) { own.report_progress(servers, interval); });
  make([&](int server, kv::PushTag tag, Buffer body) {
    tag.number = entry.pushes;
    call.send({server,
               {serialize(kv::Verb::kPush, entry.key, tag), std::move(body), priority},
               on_answer});
  });
  ++entry.pushes;
  ++pushes;
  entry.running.emplace_back(call.future(), priority);
  entry.pushes_in_flight.push_back(call.future());
  entry.last_push = {call.future(), skipped, no_gradient};
  if (given.step) entry.last_step = {*given.step, *entry.last_push};
  return *entry.last_push;
}

bool ParameterStore::is_repeat(const StoreKey& key, std::int64_t step) const {
  return state_->locked([&] { return state_->entry(key).repeated_push(step).has_value(); });
}

Push ParameterStore::push(const StoreKey& key, const std::vector<TensorView>& gradients,
                          const KeyOptions& options, const Waiter& waiter) {
  require(!gradients.empty(), "there is no gradient to push");
  const KeyInfo about = info(key);
  const Codec codec =
      kv::choose(options.codec, key, {gradients[0].dtype(), about.shape}, Role::kGradient);
  const auto held = state_->lock_for_push(key, options.step, codec.remembers(), waiter);
  Entry& entry = state_->entry(key);
  if (const auto earlier = entry.repeated_push(options.step)) return *earlier;
  const kv::Cuts& cuts = entry.cuts;
  for (const TensorView& gradient : gradients) entry.check_like(gradient, cuts.shape);
  kv::check_codec(codec, cuts);

  std::optional<Array> sum;
  if (gradients.size() > 1 || !gradients[0].contiguous())
    sum = sum_of(gradients, gradients.size() > 1 ? wide(cuts.dtype) : gradients[0].dtype());
  const TensorView& x = sum ? sum->view() : gradients[0];
  const int summands = state_->summands();
  const Magnitude magnitude = magnitude_of(x, codec, summands);

  entry.settle();
  entry.undo = nullptr;
  entry.large_residual = entry.large_residual && has_large_residual(entry, summands);
  const bool needs_trial =
      magnitude == Magnitude::kCheckDecoded || (codec.remembers() && entry.large_residual);
  entry.large_residual |= needs_trial;
  const bool finite = magnitude != Magnitude::kOverflows &&
                      !(needs_trial && overflows_when_decoded(entry, x, codec, summands));
  if (codec.remembers())
    entry.undo = [&entry, mark = entry.streams.mark()] { entry.streams.rewind(mark); };
  return state_->push(entry, options, [&](const auto& send) {
    if (!finite) {
      for (const Share& share : entry.shares) send(share.server, {0, Form::kSpoilt}, {});
      return;
    }
    for_each_piece(entry.shares, [&](const Share& share, std::size_t piece) {
      send(share.server, {0, Form::kPiece, piece, plain_tag(x, codec)},
           encode_piece(entry, x, piece, codec));
    });
  });
}

Push ParameterStore::push_nothing(const StoreKey& key, Omission why, int priority,
                                  const Waiter& waiter) {
  const auto held = state_->lock_for_push(key, std::nullopt, /*has_feedback=*/false, waiter);
  Entry& entry = state_->entry(key);
  entry.settle();
  entry.undo = nullptr;
  const Form form = why == Omission::kNoGradient ? Form::kAbsent : Form::kSpoilt;
  return state_->push(entry, {.priority = priority}, [&](const auto& send) {
    for (const Share& share : entry.shares) send(share.server, {0, form}, {});
  });
}

Push ParameterStore::push_rows(const StoreKey& key, std::span<const std::int64_t> rows,
                               const TensorView& values, const KeyOptions& options,
                               const Waiter& waiter) {
  const Codec chosen =
      kv::choose(options.codec, key, {values.dtype(), info(key).shape}, Role::kGradient);
  const Codec codec(chosen.format_name());
  const auto held = state_->lock_for_push(key, options.step, chosen.remembers(), waiter);
  Entry& entry = state_->entry(key);
  if (const auto earlier = entry.repeated_push(options.step)) return *earlier;
  const kv::Cuts& cuts = entry.cuts;
  entry.check_like(values, entry.shape_of_rows(rows.size()));
  entry.check_rows(rows);
  Merged merged = merge(cuts, rows, values);
  const Shape shape = merged.values.shape();

  entry.settle();
  std::vector<float> before;
  if (chosen.has_feedback()) {
    before = entry.residual.get(merged.rows);
    const Array sum(DType::kFloat32, shape, {});
    weighted_sum(sum.view(), {{merged.values}, {{before.data(), DType::kFloat32, shape}}});
    merged.values = merged.own.emplace(sum).view();
  }
  const TensorView& x = merged.values;
  const std::uint64_t seed =
      random_word(random_word(entry.seed, entry.settled_row_calls()), state_->rank);
  const Magnitude magnitude = magnitude_of(x, codec, state_->summands());
  bool finite = magnitude != Magnitude::kOverflows;
  std::optional<Array> sent;
  if (chosen.has_feedback() || magnitude == Magnitude::kCheckDecoded)
    sent.emplace(wide(x.dtype()), shape, Place());
  std::vector<Buffer> bodies(entry.shares.size());
  for (std::size_t i = 0; finite && i < bodies.size(); ++i) {
    const Share& share = entry.shares[i];
    const Range places = kv::places_in(merged.rows, share.rows);
    ByteWriter body;
    kv::put_row_numbers(body, std::span(merged.rows).subspan(places.first, places.count));
    if (kv::is_plain(codec)) {
      bodies[i] = kv::plain_body(cuts.view(x, places), body.bytes());
      continue;
    }
    put_rows(body, cuts, share.sections, {merged.rows, x}, codec, seed,
             sent ? &sent->view() : nullptr);
    bodies[i] = kv::body_of(body.bytes());
  }
  finite = finite && (!sent || all_finite(sent->view(), state_->summands()));
  if (chosen.has_feedback()) {
    weighted_sum(sent->view(), {{x}, {sent->view(), -1}});
    finite = finite && all_finite(sent->view());
  }

  entry.undo = nullptr;
  if (finite && chosen.has_feedback()) {
    entry.residual.set(merged.rows, {reinterpret_cast<float*>(sent->view().data()), x.count()});
    entry.undo = [&entry, rows = merged.rows, before = std::move(before)] {
      entry.residual.set(rows, before);
    };
  }
  const Form form = !finite ? Form::kSpoilt : rows.empty() ? Form::kNoRows : Form::kRows;
  Push push = state_->push(entry, options, [&](const auto& send) {
    for (std::size_t i = 0; i < bodies.size(); ++i)
      send(entry.shares[i].server, {0, form, 0, plain_tag(x, codec), options.needs_optimizer},
           bodies[i]);
  });
  if (!codec.exact()) entry.count_row_call(push.future);
  return push;
}

}  // namespace thinwire
