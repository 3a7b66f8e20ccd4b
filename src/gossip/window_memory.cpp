#include "gossip/window_memory.h"

#include <algorithm>
#include <cmath>

#include "codec/gpu/memory.h"
#include "collective/rpc_payloads.h"
#include "core/bytes.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "thinwire/gossip/gossip.h"
#include "transport/rpc_service.h"

namespace thinwire::gossip {
namespace {

constexpr std::string_view kMagic = "TWW";
constexpr std::uint8_t kVersion = 1;

void clear(const TensorView& array) {
  if (array.place().on_host()) {
    std::fill_n(array.data(), array.size_bytes(), std::byte{0});
  } else {
    gpu::runtime().clear(array.data(), array.size_bytes(), array.place());
  }
}

ByteWriter begin_record(double p, std::uint64_t count) {
  ByteWriter writer;
  writer.put_bytes(bytes_of(kMagic)).put(kVersion).put<std::uint32_t>(0).put(p).put(count);
  return writer;
}

}  // namespace

WindowMemory::WindowMemory(TensorView x, const std::vector<int>& sources,
                           const WindowOptions& options, std::uint64_t seed)
    : x_(std::move(x)), push_sum_(options.push_sum), seed_(seed) {
  for (const int source : sources) {
    const TensorView& slot = buffer({Kind::kSlot, source}).values();
    if (!options.zero_init) copy_values(slot.at(x_.place()), x_);
    transfers_[{Kind::kIncoming, source}].weight = options.zero_init ? 0 : 1;
  }
}

Array WindowMemory::zeros() const {
  return {accumulator_dtype(x_.dtype()), x_.shape(), on_own_stream(x_).place()};
}

// Returns `t` on a CUDA stream that never waits for the caller's stream.
TensorView WindowMemory::on_own_stream(const TensorView& t) const {
  return t.place().on_host() ? t : t.at(gpu::internal_stream(t.place().device));
}

WindowMemory::PeerBuffer& WindowMemory::buffer(Key key) {
  const auto found = buffers_.find(key);
  return found != buffers_.end() ? found->second
                                 : buffers_.emplace(key, PeerBuffer{{zeros()}}).first->second;
}

const TensorView& WindowMemory::scratch() {
  if (!scratch_) scratch_ = zeros();
  return scratch_->view();
}

std::map<int, std::uint64_t> WindowMemory::versions() const {
  std::map<int, std::uint64_t> counts;
  for (const auto& [key, buffer] : buffers_) {
    if (key.first == Kind::kSlot) counts[key.second] = buffer.count;
  }
  return counts;
}

bool WindowMemory::near_underflow() const {
  const double min_p = x_.dtype() == DType::kFloat16 ? 0x1p-6 : 0x1p-24;
  return push_sum_ && local_.p != 0 && std::abs(local_.p) < min_p;
}

Buffer WindowMemory::encode_full(const TensorView& values, const Codec& codec) {
  return thinwire::encoded(on_own_stream(values), codec, random_word(seed_, local_.seeds_drawn++));
}

// Returns nothing if the values are not finite. Such values are sent in full, and stay out of the
// copy.
std::optional<WindowMessage> WindowMemory::encode_delta(Key key, const Summand& values,
                                                        const Codec& codec, std::uint64_t seed) {
  PeerBuffer& coder = buffer(key);
  const Buffer storage = RpcService::allocate(encoded_size(scratch().dtype(), x_.shape(), codec));
  const auto delta = coder.encode(values, codec, seed, scratch(), {storage.data(), storage.size()});
  if (!delta) return std::nullopt;
  return WindowMessage{{.base_version = coder.count - 1}, storage.first(delta->size())};
}

// Returns nothing if `t` must be sent in full. Also records the transfer and its lag for the next
// update.
std::optional<WindowMessage> WindowMemory::encode_put_or_get(Key copy, const TensorView& t,
                                                             const Codec& codec, double weight) {
  if (local_.updated) clear_outgoing();
  const Key lag{Kind::kLag, copy.second};
  transfers_[{Kind::kOutgoing, copy.second}] = {weight, consensus_rate(codec, x_.shape())};
  buffers_.erase(lag);
  if (codec.exact()) return std::nullopt;
  // Destinations that got the same tensors have equal copies, because the seed depends only on the
  // count.
  const std::uint64_t count = buffer(copy).count;
  auto message = encode_delta(copy, {t}, count == 0 ? Codec() : codec, random_word(seed_, count));
  if (!message) return std::nullopt;
  weighted_sum(buffer(lag).values(), {{t}, {buffer(copy).values(), -1}});
  message->meta.weight = weight;
  return message;
}

// Returns nothing if the new residual is not finite.
std::optional<WindowMessage> WindowMemory::encode_with_feedback(const TensorView& t,
                                                                Delivery& delivery) {
  const Array residual = zeros();
  weighted_sum(residual.view(),
               {{t, delivery.weight}, {buffer({Kind::kResidual, delivery.peer}).values()}});
  const Buffer values = encode_full(residual.view(), delivery.codec);
  decode(values.bytes(), scratch());
  weighted_sum(residual.view(), {{residual.view()}, {scratch(), -1}});
  if (!all_finite(residual.view())) return std::nullopt;
  delivery.residual = residual;
  return WindowMessage{{}, values};
}

// Under push-sum, the copy of a lossy accumulate tracks t / p, which converges, rather than t,
// which never does. The destination gets a multiple of the copy, and whatever the copy lacks stays
// in t.
std::vector<WindowMessage> WindowMemory::encode_messages(const TensorView& t,
                                                         std::vector<Delivery>& deliveries,
                                                         bool accumulates) {
  std::map<std::string, Buffer> full_payloads;
  std::vector<WindowMessage> messages;
  for (Delivery& delivery : deliveries) {
    const Codec& codec = delivery.codec;
    const Key sent{Kind::kSent, delivery.peer};
    std::optional<WindowMessage> message;
    if (!accumulates) {
      message = encode_put_or_get(sent, t, codec, delivery.weight);
    } else if (codec.exact() && !buffers_.contains({Kind::kResidual, delivery.peer})) {
      // The tensor is sent in full, below.
    } else if (!push_sum_) {
      message = encode_with_feedback(t, delivery);
    } else if (local_.p != 0) {
      message =
          encode_delta(sent, {t, 1 / local_.p}, codec, random_word(seed_, local_.seeds_drawn++));
      if (message) message->meta.weight = delivery.weight * delivery.rate * local_.p;
    }
    if (!message) {
      const Codec exact = codec.exact() ? codec : Codec();
      if (!full_payloads.contains(exact.name()))
        full_payloads[exact.name()] = encode_full(t, exact);
      message = {{.weight = delivery.weight}, full_payloads[exact.name()]};
    }
    const bool tracks_ratio = accumulates && message->meta.base_version != WindowMessage::kNoBase;
    if (push_sum_)
      message->meta.p = tracks_ratio ? message->meta.weight : delivery.weight * local_.p;
    delivery.meta = message->meta;
    messages.push_back(std::move(*message));
  }
  return messages;
}

void WindowMemory::finish_send(const TensorView& t, double self_weight,
                               std::vector<Delivery>& deliveries, bool accumulates) {
  // Push-sum conserves mass: whatever did not reach a destination stays in `t` and in p.
  const bool conserves = accumulates && push_sum_;
  std::vector<Summand> kept{{t, self_weight}};
  double p_sent = 0;
  for (Delivery& delivery : deliveries) {
    const Key sent{Kind::kSent, delivery.peer};
    const bool is_delta = delivery.meta.base_version != WindowMessage::kNoBase;
    if (conserves && (is_delta || !delivery.arrived)) kept[0].weight += delivery.weight;
    if (!delivery.arrived) {
      buffers_.erase(sent);
      if (accumulates) continue;
      buffers_.erase({Kind::kLag, delivery.peer});
      transfers_.erase({Kind::kOutgoing, delivery.peer});
    } else if (delivery.residual && delivery.codec.exact()) {
      buffers_.erase({Kind::kResidual, delivery.peer});
    } else if (delivery.residual) {
      buffer({Kind::kResidual, delivery.peer}).reference = *delivery.residual;
    } else if (conserves && is_delta) {
      kept.push_back({buffer(sent).values(), -delivery.meta.weight});
      p_sent += delivery.meta.p;
    }
  }
  if (!conserves && !std::ranges::all_of(deliveries, &Delivery::arrived)) return;
  if (kept.size() > 1 || kept[0].weight != 1) weighted_sum(on_own_stream(t), kept);
  if (push_sum_) local_.p = kept[0].weight * local_.p - p_sent;
  if (!accumulates && self_weight != 1 && t.aliases(x_)) local_.scale = self_weight;
}

void WindowMemory::receive(int source, const WindowMessage& message, const Codec& codec,
                           bool accumulates) {
  apply_to_slot({Kind::kReceived, source}, message, codec, accumulates);
}

void WindowMemory::apply_to_slot(Key key, const WindowMessage& message, const Codec& codec,
                                 bool accumulates) {
  const int source = key.second;
  const auto [weight, p, base_version] = message.meta;
  decode_into(message.values.bytes(), scratch());
  const TensorView* values = &scratch();
  if (base_version != WindowMessage::kNoBase) {
    PeerBuffer& coder = buffer(key);
    if (!coder.apply(base_version, scratch())) {
      throw MismatchError(cat("ranks disagree about what rank ", source, " has sent to a window: ",
                              "all must load its state from the same moment"));
    }
    values = &coder.values();
  }
  PeerBuffer& slot = buffer({Kind::kSlot, source});
  weighted_sum(slot.values(), {{*values, weight}, {slot.values(), accumulates ? 1.0 : 0.0}});
  slot.p = accumulates ? slot.p + p : p;
  ++slot.count;
  LastTransfer& last = transfers_[{Kind::kIncoming, source}];
  last = accumulates ? LastTransfer{last.weight + weight}
                     : LastTransfer{weight, consensus_rate(codec, x_.shape())};
}

std::uint64_t WindowMemory::fetched_version(int source) const {
  const auto found = buffers_.find({Kind::kFetched, source});
  return found != buffers_.end() ? found->second.count : 0;
}

WindowMessage WindowMemory::encode_for_reader(int reader, const Codec& codec,
                                              std::uint64_t reader_version) {
  const Key served{Kind::kServed, reader};
  if (!codec.exact() && buffer(served).count != reader_version) buffers_.erase(served);
  std::optional<WindowMessage> message = encode_put_or_get(served, x_, codec, 1);
  if (!message) message = {{}, encode_full(x_, codec.exact() ? codec : Codec())};
  message->meta.p = push_sum_ ? local_.p : 0;
  return *message;
}

void WindowMemory::receive_fetched(const Delivery& delivery, WindowMessage message) {
  message.meta.weight = delivery.weight;
  message.meta.p *= delivery.weight;
  apply_to_slot({Kind::kFetched, delivery.peer}, message, delivery.codec, /*accumulates=*/false);
}

void WindowMemory::clear_outgoing() {
  std::erase_if(buffers_, [](const auto& entry) { return entry.first.first == Kind::kLag; });
  std::erase_if(transfers_, [](const auto& entry) { return entry.first.first == Kind::kOutgoing; });
  local_.scale = 1;
  local_.updated = false;
}

// Multiplies each slot's weight by its rate, and gives the weight that this removes to x.
topology::Round WindowMemory::damped_round(topology::Round round) const {
  double total = 0;
  double withheld = 0;
  for (auto& [source, weight] : round.src) {
    const LastTransfer& last = transfers_.at({Kind::kIncoming, source});
    total += std::abs(weight * last.weight);
    withheld += std::abs(weight * last.weight) * (1 - last.rate);
    weight *= last.rate;
  }
  if (withheld > 0) round.self_weight += withheld / total * (1 / local_.scale - round.self_weight);
  return round;
}

// Returns the terms that add back the lag of this rank's copies. The destinations together take the
// fraction of x that this rank does not keep. How they divide that fraction matters only if their
// copies differ, and the weights are then assumed to be symmetric or equal.
std::vector<Summand> WindowMemory::lag_terms(const topology::Round& round) const {
  const std::map<Key, LastTransfer> sent(transfers_.lower_bound({Kind::kOutgoing, 0}),
                                         transfers_.end());
  const bool mutual = std::ranges::all_of(
      sent, [&](const auto& entry) { return round.src.contains(entry.first.second); });
  std::vector<Summand> terms;
  double total = 0;
  for (const auto& [key, last] : sent) {
    const double share = std::abs(last.weight * (mutual ? round.src.at(key.second) : 1));
    total += share;
    if (const auto lag = buffers_.find({Kind::kLag, key.second});
        lag != buffers_.end() && share > 0)
      terms.push_back({lag->second.values(), share * last.rate});
  }
  for (Summand& term : terms) term.weight *= (1 - local_.scale * round.self_weight) / total;
  return terms;
}

void WindowMemory::update(const UpdateOptions& options, bool by_topology) {
  // An update that keeps all of x reads the slots as they are. So does an update that keeps none of
  // x, unless its weights are the topology's.
  const double kept = local_.scale * options.round->self_weight;
  const bool averages = kept < 1 && (kept > 0 || (by_topology && local_.scale > 0));
  const topology::Round round = averages ? damped_round(*options.round) : *options.round;
  std::vector<Summand> terms{{x_, round.self_weight}};
  double p = round.self_weight * local_.p;
  for (const auto& [source, weight] : round.src) {
    const PeerBuffer& slot = buffer({Kind::kSlot, source});
    terms.push_back({slot.values(), weight});
    p += weight * slot.p;
  }
  if (averages) std::ranges::copy(lag_terms(*options.round), std::back_inserter(terms));
  const TensorView out = options.out.value_or(x_);
  weighted_sum(on_own_stream(out), terms);
  local_.updated = true;
  if (!options.out || out.aliases(x_)) {
    if (push_sum_) local_.p = p;
    clear_outgoing();
  }
  for (const auto& [source, weight] : round.src) {
    PeerBuffer& slot = buffer({Kind::kSlot, source});
    slot.count = 0;
    if (!options.reset) continue;
    clear(slot.values());
    slot.p = 0;
    transfers_[{Kind::kIncoming, source}] = {.weight = 0};
  }
}

std::string WindowMemory::name_of(Key key) {
  constexpr const char* kKinds[] = {"slot", "sent", "received", "served", "fetched",
                                    "owed", "lag",  "in",       "out"};
  return cat(kKinds[static_cast<int>(key.first)], " ", key.second);
}

WindowMemory::Key WindowMemory::key_of(const std::string& name) {
  const int peer = static_cast<int>(parse_integer(name.substr(name.find(' ') + 1)).value_or(-1));
  for (int kind = 0; kind <= static_cast<int>(Kind::kOutgoing); ++kind) {
    if (const Key key{static_cast<Kind>(kind), peer}; name_of(key) == name) return key;
  }
  throw DecodeError("the state does not come from a window");
}

StateDict WindowMemory::state_dict() const {
  StateDict state{seed_, {}};
  state.streams["own"] = begin_record(local_.p, local_.seeds_drawn)
                             .put(local_.scale)
                             .put<std::uint8_t>(local_.updated)
                             .take();
  for (const auto& [key, buffer] : buffers_) {
    state.streams[name_of(key)] =
        begin_record(buffer.p, buffer.count).put_bytes(encode(buffer.values(), {})).take();
  }
  for (const auto& [key, transfer] : transfers_)
    state.streams[name_of(key)] = begin_record(0, 0).put(transfer).take();
  return state;
}

void WindowMemory::load_state_dict(const StateDict& state) {
  if (!state.streams.contains("own")) throw DecodeError("the state does not come from a window");
  LocalState local;
  std::map<Key, PeerBuffer> buffers;
  std::map<Key, LastTransfer> transfers;
  for (const auto& [name, record] : state.streams) {
    ByteReader reader(record, "state of a window");
    reader.expect_format(kMagic, kVersion);
    reader.get<std::uint32_t>();
    const auto p = reader.get<double>();
    const auto count = reader.get<std::uint64_t>();
    if (name == "own") {
      local = {p, count};
      if (reader.rest().empty()) continue;
      local.scale = reader.get<double>();
      local.updated = reader.get<std::uint8_t>() != 0;
    } else if (const Key key = key_of(name); key.first >= Kind::kIncoming) {
      transfers[key] = reader.get<LastTransfer>();
    } else {
      decode_into(reader.rest(),
                  buffers.emplace(key, PeerBuffer{{zeros(), count}, p}).first->second.values());
      if (key.first == Kind::kSlot) transfers.try_emplace({Kind::kIncoming, key.second});
    }
  }
  const auto sources = [](const std::map<Key, PeerBuffer>& all_buffers) {
    std::vector<int> ranks;
    for (const auto& [key, buffer] : all_buffers) {
      if (key.first == Kind::kSlot) ranks.push_back(key.second);
    }
    return ranks;
  };
  if (sources(buffers) != sources(buffers_))
    throw std::invalid_argument("the state is for other sources: load each rank's own");
  buffers_ = std::move(buffers);
  seed_ = state.seed;
  local_ = local;
  transfers_ = std::move(transfers);
}

}  // namespace thinwire::gossip
