// A worker's pushes. A push is encoded on the caller's thread, so that its tensors can be reused
// when it returns. A large push is encoded no faster than its servers take it.
//
// Servers apply a push piece by piece, and cannot undo a piece. So before a worker sends anything,
// it checks whether its gradient could make the sum overflow, and if so tells all of the key's
// servers to skip the update.

#include <algorithm>
#include <utility>

#include "core/random.h"
#include "core/require.h"
#include "store/overflow.h"
#include "store/store_state.h"
#include "thinwire/codec/encode.h"

namespace thinwire {
namespace {

using kv::GradientForm;
using kv::kCodecHeadroom;
using kv::KeyEntry;
using kv::ShardRange;

// Whether a gradient can be summed: certainly, only if it still can after its codec, or not at all.
enum class Magnitude : std::uint8_t { kSafe, kCheckDecoded, kOverflows };

Magnitude magnitude_of(const TensorView& x, const Codec& codec, int summands) {
  // Nothing is known about how far a custom codec may enlarge a value.
  if (codec.custom() == nullptr && all_finite(x, summands * (codec.exact() ? 1 : kCodecHeadroom)))
    return Magnitude::kSafe;
  return all_finite(x, summands) ? Magnitude::kCheckDecoded : Magnitude::kOverflows;
}

std::string stream_of(const KeyEntry& entry, std::size_t piece) {
  return cat(entry.key, " piece ", piece);
}

// Error feedback adds the residual to the gradient, so a large residual can make a small push
// overflow.
bool has_large_residual(const KeyEntry& entry, int summands) {
  for (std::size_t piece = 0; piece < entry.layout.pieces; ++piece) {
    const std::vector<float> residual = entry.streams.residual(stream_of(entry, piece));
    if (!all_finite(residual, summands * kCodecHeadroom)) return true;
  }
  return false;
}

Buffer encode_piece(KeyEntry& entry, const TensorView& x, std::size_t piece, const Codec& codec) {
  const TensorView values = entry.layout.piece(x, piece);
  if (kv::is_raw(codec)) return kv::raw_payload(values);
  const Buffer buffer = RpcService::allocate(encoded_size(x.dtype(), values.shape(), codec));
  const auto used = encode_next(values, codec, {buffer.data(), buffer.size()}, entry.streams,
                                stream_of(entry, piece));
  return buffer.first(used.size());
}

// Encodes all of `x` into `payloads` before any is sent, and returns whether its decoded values can
// be summed. If they cannot, or if the codec throws, the codec's state is restored.
bool encode_and_check(KeyEntry& entry, const TensorView& x, const Codec& codec, int summands,
                      std::vector<Buffer>& payloads) {
  const Streams::Mark mark = entry.streams.mark();
  bool finite = true;
  try {
    for (std::size_t piece = 0; finite && piece < entry.layout.pieces; ++piece) {
      const Array decoded(accumulator_dtype(x.dtype()), entry.layout.piece(x, piece).shape(), {});
      decode(payloads.emplace_back(encode_piece(entry, x, piece, codec)).bytes(), decoded.view());
      finite = all_finite(decoded.view(), summands);
    }
  } catch (...) {
    entry.streams.rewind(mark);
    throw;
  }
  if (!finite) entry.streams.rewind(mark);
  return finite;
}

std::uint64_t raw_dtype_of(const TensorView& x, const Codec& codec) {
  return kv::is_raw(codec) ? static_cast<std::uint64_t>(x.dtype()) : kv::PushHeader::kEncoded;
}

// The pieces of a dense push that are still to send, and those that are on their way.
class PieceQueue {
 public:
  // `encoded` has the payload of every piece, or is empty if they are yet to be encoded.
  PieceQueue(KeyEntry& entry, const TensorView& x, const Codec& codec, std::vector<Buffer> encoded,
             const kv::PushSender& send)
      : entry_(entry), x_(x), codec_(codec), encoded_(std::move(encoded)), send_(send) {
    for_each_piece(entry.shards, [this](const ShardRange& shard, std::size_t piece) {
      unsent_.emplace_back(&shard, piece);
    });
  }

  // Sends pieces until none is left, or over `max_bytes` are on their way. In the second case,
  // returns what to wait for.
  std::optional<Future> send_up_to(std::size_t max_bytes) {
    for (; !unsent_.empty(); unsent_.pop_front()) {
      for (; !unanswered_.empty() && unanswered_.front().first.done(); unanswered_.pop_front())
        bytes_ -= unanswered_.front().second;
      // Waiting for a quarter of them saves wake-ups.
      if (bytes_ > std::max(max_bytes, windows_->load())) {
        update_windows();
        return first_unanswered_from(unanswered_.size() / 4);
      }
      const auto [shard, piece] = unsent_.front();
      const Buffer payload =
          encoded_.empty() ? encode_piece(entry_, x_, piece, codec_) : std::move(encoded_[piece]);
      std::optional<Promise> answered;
      // A shard's last piece is answered only after the update, which waits for other workers.
      if (piece + 1 < shard->pieces.first + shard->pieces.count) {
        unanswered_.emplace_back(answered.emplace().future(), payload.size());
        bytes_ += payload.size();
      }
      send_(shard->server, {0, GradientForm::kPiece, piece, raw_dtype_of(x_, codec_)}, payload,
            answered);
    }
    return std::nullopt;
  }

 private:
  void update_windows() const {
    send_.call.post([windows = windows_, shards = entry_.shards](kv::Client& client, auto /*id*/) {
      std::size_t total = 0;
      for (const ShardRange& shard : shards) total += client.window(shard.server);
      *windows = total;
    });
  }

  // Servers answer independently of each other, so that piece may be done while the oldest is not.
  Future first_unanswered_from(std::size_t index) const {
    return unanswered_[unanswered_[index].first.done() ? 0 : index].first;
  }

  KeyEntry& entry_;
  const TensorView& x_;
  const Codec& codec_;
  std::vector<Buffer> encoded_;
  const kv::PushSender& send_;
  std::deque<std::pair<const ShardRange*, std::size_t>> unsent_;
  std::deque<std::pair<Future, std::size_t>> unanswered_;  // With their sizes.
  std::size_t bytes_ = 0;
  // What the links to the servers need in flight. The event loop writes it.
  std::shared_ptr<std::atomic<std::size_t>> windows_ = std::make_shared<std::atomic<std::size_t>>();
};

// Returns the sum of the gradients, on the device and stream of the first.
Array sum_of(const std::vector<TensorView>& gradients, DType dtype) {
  const TensorView& first = gradients[0];
  Array sum(dtype, first.shape(), first.place());
  std::vector<Array> moved;
  std::vector<Summand> terms;
  moved.reserve(gradients.size());
  for (const TensorView& gradient : gradients) {
    const Place place = gradient.place();
    const bool same_stream =
        place.device == first.place().device && place.stream == first.place().stream;
    if (!same_stream) {
      const Array on_host(gradient.dtype(), first.shape(), {});
      copy_values(on_host.view(), gradient);
      copy_values(moved.emplace_back(gradient.dtype(), first.shape(), first.place()).view(),
                  on_host.view());
    }
    terms.push_back({same_stream ? gradient : moved.back().view()});
  }
  weighted_sum(sum.view(), terms);
  return sum;
}

// A sparse gradient whose rows ascend and do not repeat.
struct MergedRows {
  std::vector<std::int64_t> rows;
  TensorView values;             // A contiguous array on the host.
  std::optional<Array> storage;  // Holds `values`, unless they are the caller's.
};

// Sorts the rows, and adds up duplicates in the order given.
MergedRows merge_rows(const kv::Partitioning& layout, std::span<const std::int64_t> rows,
                      const TensorView& values) {
  std::vector<std::pair<std::int64_t, std::size_t>> order(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) order[i] = {rows[i], i};
  if (!std::is_sorted(order.begin(), order.end())) std::sort(order.begin(), order.end());
  std::vector<std::int64_t> distinct;
  for (const auto& [row, index] : order) {
    if (distinct.empty() || distinct.back() != row) distinct.push_back(row);
  }
  const DType dtype =
      distinct.size() == rows.size() ? layout.dtype : accumulator_dtype(layout.dtype);
  // A gradient of higher precision is not rounded to a 16-bit key's dtype.
  const DType work_dtype = values.dtype() == layout.dtype ? dtype : accumulator_dtype(layout.dtype);
  std::optional<Array> converted;
  if (!values.contiguous() || !values.place().on_host() || values.dtype() != work_dtype)
    copy_values(converted.emplace(work_dtype, values.shape(), Place()).view(), values);
  const TensorView& source = converted ? converted->view() : values;

  if (std::equal(distinct.begin(), distinct.end(), rows.begin(), rows.end()))
    return {std::move(distinct), layout.view(source, {0, rows.size()}), converted};
  const Array sums(work_dtype, layout.shape_of(distinct.size()), {});
  const std::size_t size = layout.row_length * item_size(work_dtype);
  for (std::size_t i = 0, target = 0; i < order.size(); ++i) {
    const std::byte* const row = source.data() + order[i].second * size;
    if (i > 0 && order[i].first == order[i - 1].first) {
      add_values(work_dtype, sums.view().data() + (target - 1) * size, row, layout.row_length);
    } else {
      std::copy_n(row, size, sums.view().data() + target++ * size);
    }
  }
  return {std::move(distinct), sums.view(), sums};
}

}  // namespace

std::unique_lock<BlockingMutex> ParameterStore::State::lock_for_push(
    const StoreKey& key, std::optional<std::int64_t> step, bool has_feedback,
    const Waiter& waiter) {
  for (;;) {
    auto guard = lock();
    const std::optional<Future> earlier = entry(key).blocking_push(has_feedback);
    if (!earlier || entry(key).repeated_push(step)) return guard;
    guard.unlock();
    waiter_or_default(waiter)(*earlier);
  }
}

void kv::PushSender::operator()(int server, PushHeader header, Buffer payload,
                                const std::optional<Promise>& answered) const {
  // The callback is destroyed after an error too, when it has not been called.
  std::shared_ptr<void> token;
  if (answered) token = {nullptr, [promise = *answered](void* /*none*/) { promise.finish(); }};
  auto on_response = [skipped = skipped, no_gradient = no_gradient,
                      token](const Message& response) {
    if (response.header.empty()) return;
    const auto status = static_cast<PushStatus>(response.header[0]);
    require(status != PushStatus::kNoOptimizer,
            "a push in async mode, or of an embedding, needs an optimizer: set one first");
    if (status == PushStatus::kSkipped) *skipped = true;
    if (status == PushStatus::kNoGradient) *no_gradient = true;
  };
  header.number = number;
  call.send({server,
             {serialize(Opcode::kPush, key, header), std::move(payload), priority},
             std::move(on_response)});
}

Push ParameterStore::State::push(KeyEntry& entry, const KeyOptions& key_options,
                                 const std::function<void(const kv::PushSender&)>& produce) {
  const int priority = entry.priority_for(key_options.priority);
  const kv::Call call = begin_call("push", entry.key);
  call.post(
      [servers = options.servers, interval = group->options.timeout / 4](
          kv::Client& rpc_client, auto /*id*/) { rpc_client.report_progress(servers, interval); });
  const auto skipped = std::make_shared<std::atomic<bool>>(false);
  const auto no_gradient = std::make_shared<std::atomic<bool>>(false);
  Push started{call.future(), skipped, no_gradient};
  // The push counts already, because other calls may follow it while it waits.
  const kv::PushSender send{call, entry.key, entry.pushes++, priority, skipped, no_gradient};
  ++pushes;
  entry.calls_in_flight.emplace_back(call.future(), priority);
  entry.pushes_in_flight.push_back(call.future());
  const auto last_push = std::exchange(entry.last_push, started);
  const auto last_step = entry.last_step;
  if (key_options.step) entry.last_step = {*key_options.step, started};
  try {
    produce(send);
  } catch (...) {
    --entry.pushes;
    --pushes;
    entry.pushes_in_flight.pop_back();
    entry.last_push = last_push;
    entry.last_step = last_step;
    throw;
  }
  return started;
}

bool ParameterStore::is_repeat(const StoreKey& key, std::int64_t step) const {
  return state_->locked([&] { return state_->entry(key).repeated_push(step).has_value(); });
}

Push ParameterStore::push(const StoreKey& key, const std::vector<TensorView>& gradients,
                          const KeyOptions& options, const Waiter& waiter) {
  require(!gradients.empty(), "there is no gradient to push");
  const KeyInfo key_info = info(key);
  const Codec codec =
      kv::choose_codec(options.codec, key, {gradients[0].dtype(), key_info.shape}, Role::kGradient);
  auto guard = state_->lock_for_push(key, options.step, codec.remembers(), waiter);
  KeyEntry& entry = state_->entry(key);
  if (const auto earlier = entry.repeated_push(options.step)) return *earlier;
  const kv::Partitioning& layout = entry.layout;
  for (const TensorView& gradient : gradients) entry.check_tensor(gradient, layout.shape);
  kv::check_codec(codec, layout);

  std::optional<Array> sum;
  if (gradients.size() > 1 || !gradients[0].contiguous())
    sum = sum_of(gradients,
                 gradients.size() > 1 ? accumulator_dtype(layout.dtype) : gradients[0].dtype());
  const TensorView& x = sum ? sum->view() : gradients[0];
  const int summands = state_->summands();
  const Magnitude magnitude = magnitude_of(x, codec, summands);

  entry.roll_back_if_dropped();
  entry.rollback = nullptr;
  entry.large_residual = entry.large_residual && has_large_residual(entry, summands);
  const bool needs_trial =
      magnitude == Magnitude::kCheckDecoded || (codec.remembers() && entry.large_residual);
  entry.large_residual |= needs_trial;
  if (codec.remembers())
    entry.rollback = [&entry, mark = entry.streams.mark()] { entry.streams.rewind(mark); };
  std::vector<Buffer> encoded;
  const bool finite = magnitude != Magnitude::kOverflows &&
                      (!needs_trial || encode_and_check(entry, x, codec, summands, encoded));
  std::exception_ptr interruption;
  Push push = state_->push(entry, options, [&](const kv::PushSender& send) {
    if (!finite) {
      for (const ShardRange& shard : entry.shards)
        send(shard.server, {0, GradientForm::kNonFinite}, {});
      return;
    }
    PieceQueue pieces(entry, x, codec, std::move(encoded), send);
    std::optional<Future> room = pieces.send_up_to(options.max_queued_bytes);
    // From here on other calls may build on this push, so it cannot be taken back.
    const auto send_more = [&](std::size_t max_bytes) {
      try {
        room = pieces.send_up_to(max_bytes);
      } catch (const std::exception& error) {
        room.reset();
        send.call.post([scheduler = state_->group->scheduler,
                        why = cat("half of a push was sent: ", error.what())](
                           auto& /*client*/, auto /*id*/) { scheduler->abort(why); });
      }
      if (!room) send.call.seal(nullptr);
    };
    const auto unlocked = [&](const auto& work) {
      state_->finish_push = [&] { send_more(SIZE_MAX); };
      guard.unlock();
      try {
        work();
      } catch (...) {
        interruption = std::current_exception();
      }
      guard.lock();
      if (room) state_->finish_push = nullptr;
    };
    if (room && options.before_waiting) {
      state_->in_before_waiting = true;
      unlocked([&, started = *entry.last_push] { options.before_waiting(started); });
      state_->in_before_waiting = false;
    }
    while (room && !interruption) {
      unlocked([&, future = *room] { state_->waiter_or_default(waiter)(future); });
      if (room && !interruption) send_more(options.max_queued_bytes);
    }
    if (room) send_more(SIZE_MAX);  // Half a push would leave the key half updated.
  });
  if (interruption) std::rethrow_exception(interruption);
  return push;
}

Push ParameterStore::push_nothing(const StoreKey& key, Omission why, int priority,
                                  const Waiter& waiter) {
  const auto guard = state_->lock_for_push(key, std::nullopt, /*has_feedback=*/false, waiter);
  KeyEntry& entry = state_->entry(key);
  entry.roll_back_if_dropped();
  entry.rollback = nullptr;
  const GradientForm form =
      why == Omission::kNoGradient ? GradientForm::kNoGradient : GradientForm::kNonFinite;
  return state_->push(entry, {.priority = priority}, [&](const auto& send) {
    for (const ShardRange& shard : entry.shards) send(shard.server, {0, form}, {});
  });
}

Push ParameterStore::push_rows(const StoreKey& key, std::span<const std::int64_t> rows,
                               const TensorView& values, const KeyOptions& options,
                               const Waiter& waiter) {
  const Codec chosen =
      kv::choose_codec(options.codec, key, {values.dtype(), info(key).shape}, Role::kGradient);
  const Codec codec(chosen.format_name());
  const auto guard = state_->lock_for_push(key, options.step, chosen.remembers(), waiter);
  KeyEntry& entry = state_->entry(key);
  if (const auto earlier = entry.repeated_push(options.step)) return *earlier;
  const kv::Partitioning& layout = entry.layout;
  entry.check_tensor(values, entry.shape_of_rows(rows.size()));
  entry.check_rows(rows);
  MergedRows merged = merge_rows(layout, rows, values);
  const Shape shape = merged.values.shape();

  entry.roll_back_if_dropped();
  std::vector<float> old_residual;
  if (chosen.has_feedback()) {
    old_residual = entry.residual.get(merged.rows);
    const Array sum(DType::kFloat32, shape, {});
    weighted_sum(sum.view(), {{merged.values}, {{old_residual.data(), DType::kFloat32, shape}}});
    merged.values = merged.storage.emplace(sum).view();
  }
  const TensorView& x = merged.values;
  const std::uint64_t seed =
      random_word(random_word(entry.seed, entry.row_call_count()), state_->rank);
  const Magnitude magnitude = magnitude_of(x, codec, state_->summands());
  bool finite = magnitude != Magnitude::kOverflows;
  std::optional<Array> decoded;
  if (chosen.has_feedback() || magnitude == Magnitude::kCheckDecoded)
    decoded.emplace(accumulator_dtype(x.dtype()), shape, Place());
  std::vector<Buffer> payloads(entry.shards.size());
  for (std::size_t i = 0; finite && i < payloads.size(); ++i) {
    const ShardRange& shard = entry.shards[i];
    const Range indices = kv::indices_in(merged.rows, shard.rows);
    ByteWriter payload;
    kv::put_row_numbers(payload, std::span(merged.rows).subspan(indices.first, indices.count));
    if (kv::is_raw(codec)) {
      payloads[i] = kv::raw_payload(layout.view(x, indices), payload.bytes());
      continue;
    }
    put_rows(payload, layout, shard.sections, {merged.rows, x}, codec, seed,
             decoded ? &decoded->view() : nullptr);
    payloads[i] = kv::make_payload(payload.bytes());
  }
  finite = finite && (!decoded || all_finite(decoded->view(), state_->summands()));
  if (chosen.has_feedback()) {
    weighted_sum(decoded->view(), {{x}, {decoded->view(), -1}});
    finite = finite && all_finite(decoded->view());
  }

  entry.rollback = nullptr;
  if (finite && chosen.has_feedback()) {
    entry.residual.set(merged.rows, {reinterpret_cast<float*>(decoded->view().data()), x.count()});
    entry.rollback = [&entry, rows = merged.rows, old_residual = std::move(old_residual)] {
      entry.residual.set(rows, old_residual);
    };
  }
  const GradientForm form = !finite        ? GradientForm::kNonFinite
                            : rows.empty() ? GradientForm::kNoRows
                                           : GradientForm::kRows;
  Push push = state_->push(entry, options, [&](const auto& send) {
    for (std::size_t i = 0; i < payloads.size(); ++i)
      send(entry.shards[i].server, {0, form, 0, raw_dtype_of(x, codec), options.needs_optimizer},
           payloads[i]);
  });
  if (!codec.exact()) entry.count_row_call(push.future);
  return push;
}

}  // namespace thinwire
