// A pull's requests overtake everything, and wait on the servers for the pushes that they follow.

#include <algorithm>
#include <climits>

#include "codec/gpu/memory.h"
#include "core/random.h"
#include "core/require.h"
#include "store/store_state.h"

namespace thinwire {
namespace {

using kv::Entry;
using kv::Message;
using kv::PullTag;
using kv::Share;

// Where answers are decoded: in the output itself if that can be done, and otherwise beside it.
class Landing {
 public:
  Landing(std::vector<TensorView> outs, DType dtype) : outs_(std::move(outs)) {
    for (TensorView& out : outs_) {
      out.check_writable();
      if (out.place().on_host()) continue;
      gpu::runtime().synchronize(out.place());
      out = out.at(gpu::housekeeping(out.place().device));
    }
    const TensorView& first = outs_[0];
    const bool holds = first.dtype() == dtype || item_size(first.dtype()) > item_size(dtype);
    if (!holds || !first.contiguous() || !first.place().on_host())
      spare_.emplace(dtype, first.shape(), Place());
  }

  const TensorView& view() const { return spare_ ? spare_->view() : outs_[0]; }
  void deliver() const {
    for (const TensorView& out : std::span(outs_).subspan(spare_ ? 0 : 1)) copy_values(out, view());
  }

 private:
  std::vector<TensorView> outs_;
  std::optional<Array> spare_;
};

Message request_for(const std::string& key, const PullTag& tag, const Codec& codec,
                    Buffer body = {}) {
  return {serialize(kv::Verb::kPull, key, tag, codec.format_name()), std::move(body), INT_MAX};
}

void add_difference(kv::Copies& copies, std::size_t piece, const Message& answer,
                    const TensorView& out, DType dtype) {
  const Buffer room = RpcService::allocate(out.count() * item_size(dtype));
  const TensorView difference(room.data(), dtype, out.shape());
  decode_into(answer.body.bytes(), difference);
  if (answer.header.empty()) {  // They are the values themselves, which are not finite.
    copies.erase(piece);
    return copy_values(out, difference);
  }
  if (!copies.contains(piece)) copies.emplace(piece, DeltaCoder{{dtype, out.shape(), {}}});
  DeltaCoder& coder = copies.at(piece);
  if (!coder.apply(ByteReader(answer.header, "answer to a pull").get<std::uint64_t>(), difference))
    throw MismatchError("an earlier pull has failed, and this one builds on it");
  copy_values(out, coder.reference.view());
}

}  // namespace

Future ParameterStore::pull_async(const StoreKey& key, const std::vector<TensorView>& outs,
                                  const KeyOptions& options) {
  require(!outs.empty(), "there is no output to pull into");
  const KeyInfo about = info(key);
  const Codec codec = kv::choose(options.codec, key, {about.dtype, about.shape}, Role::kParameter);
  const auto held = state_->lock();
  Entry& entry = state_->entry(key);
  const kv::Cuts& cuts = entry.cuts;
  for (const TensorView& out : outs) entry.check_like(out, cuts.shape);
  kv::check_codec(codec, cuts);
  const auto landing = std::make_shared<const Landing>(outs, cuts.dtype);
  const bool in_step =
      codec.exact() || (entry.last_difference && !kv::has_failed(*entry.last_difference));

  const int priority = entry.priority_for(options.priority);
  const kv::Call call =
      state_->begin("pull", entry.key, {.finish = [landing] { landing->deliver(); }});
  for_each_piece(entry.shares, [&](const Share& share, std::size_t piece) {
    const PullTag tag{entry.pushes, piece, priority, PullTag::kInStep, entry.seed};
    const auto on_answer = [=, out = cuts.piece(landing->view(), piece), copies = entry.copies,
                            dtype = cuts.dtype](const Message& answer) {
      if (kv::is_plain(codec))
        return copy_values(out, kv::plain_view(answer.body.bytes(), dtype, out.shape()));
      if (codec.exact()) return decode_into(answer.body.bytes(), out);
      add_difference(*copies, piece, answer, out, wide(dtype));
    };
    if (in_step) return call.send({share.server, request_for(entry.key, tag, codec), on_answer});
    call.post([=, key = entry.key, copies = entry.copies](kv::Client& client, auto number) {
      const auto copy = copies->find(piece);
      PullTag telling = tag;
      telling.copy = copy != copies->end() ? copy->second.count : 0;
      const Buffer body = telling.copy != 0 ? encoded(copy->second.reference.view(), {}) : Buffer();
      client.send(number, {share.server, request_for(key, telling, codec, body), on_answer});
    });
  });
  if (!codec.exact()) entry.last_difference = call.future();
  entry.running.emplace_back(call.future(), priority);
  return call.future();
}

Future ParameterStore::pull_rows_async(const StoreKey& key, std::vector<std::int64_t> rows,
                                       const TensorView& out, const KeyOptions& options) {
  const KeyInfo about = info(key);
  const Codec codec = kv::choose(options.codec, key, {about.dtype, about.shape}, Role::kParameter);
  require(!codec.has_feedback() || codec.low_rank() != nullptr,
          "pulled rows are coded as they are, with no feedback: choose a codec such as 'int8'");
  const auto held = state_->lock();
  Entry& entry = state_->entry(key);
  entry.check_like(out, entry.shape_of_rows(rows.size()));
  entry.check_rows(rows);
  require(std::adjacent_find(rows.begin(), rows.end(), std::greater_equal()) == rows.end(),
          "the rows must ascend");
  const auto landing = std::make_shared<const Landing>(std::vector{out}, entry.cuts.dtype);

  const int priority = entry.priority_for(options.priority);
  const PullTag tag{entry.pushes, PullTag::kRows, priority, PullTag::kInStep,
                    random_word(~entry.seed, entry.settled_row_calls())};
  const kv::Call call =
      state_->begin("pull_rows", entry.key, {.finish = [landing] { landing->deliver(); }});
  if (!codec.exact()) entry.count_row_call(call.future());
  for (const Share& share : entry.shares) {
    const Range places = kv::places_in(rows, share.rows);
    if (places.count == 0) continue;
    ByteWriter numbers;
    kv::put_row_numbers(numbers, std::span(rows).subspan(places.first, places.count));
    const auto on_answer = [=, cuts = entry.cuts,
                            values =
                                entry.cuts.view(landing->view(), places)](const Message& answer) {
      ByteReader reader(answer.body.bytes(), "answer to a pull");
      if (!kv::is_plain(codec)) return get_rows(reader, cuts, values, places.count);
      copy_values(values, kv::plain_view(reader.rest(), cuts.dtype, values.shape()));
    };
    call.send({share.server, request_for(entry.key, tag, codec, kv::body_of(numbers.bytes())),
               on_answer});
  }
  entry.running.emplace_back(call.future(), priority);
  return call.future();
}

}  // namespace thinwire
