#include "gossip/window_memory.h"

#include <algorithm>
#include <cmath>

#include "codec/gpu/memory.h"
#include "collective/bodies.h"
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
    const TensorView& slot = cell({Use::kSlot, source}).values();
    if (!options.zero_init) copy_values(slot.at(x_.place()), x_);
    transfers_[{Use::kIn, source}].weight = options.zero_init ? 0 : 1;
  }
}

Array WindowMemory::zeros() const { return {wide(x_.dtype()), x_.shape(), here(x_).place()}; }

// On a stream that never waits for the caller's.
TensorView WindowMemory::here(const TensorView& t) const {
  return t.place().on_host() ? t : t.at(gpu::housekeeping(t.place().device));
}

WindowMemory::Cell& WindowMemory::cell(Key key) {
  const auto found = cells_.find(key);
  return found != cells_.end() ? found->second : cells_.emplace(key, Cell{{zeros()}}).first->second;
}

const TensorView& WindowMemory::scratch() {
  if (!scratch_) scratch_ = zeros();
  return scratch_->view();
}

std::map<int, std::uint64_t> WindowMemory::versions() const {
  std::map<int, std::uint64_t> counts;
  for (const auto& [key, cell] : cells_) {
    if (key.first == Use::kSlot) counts[key.second] = cell.count;
  }
  return counts;
}

bool WindowMemory::short_of_mass() const {
  const double least = x_.dtype() == DType::kFloat16 ? 0x1p-6 : 0x1p-24;
  return push_sum_ && own_.p != 0 && std::abs(own_.p) < least;
}

Buffer WindowMemory::encoded(const TensorView& values, const Codec& codec) {
  return thinwire::encoded(here(values), codec, random_word(seed_, own_.draws++));
}

// Nothing, if the values are not finite: those go whole, and stay out of the copy.
std::optional<Parcel> WindowMemory::pack_difference(Key key, const Summand& values,
                                                    const Codec& codec, std::uint64_t seed) {
  Cell& known = cell(key);
  const Buffer room = RpcService::allocate(encoded_size(scratch().dtype(), x_.shape(), codec));
  const auto message = known.encode(values, codec, seed, scratch(), {room.data(), room.size()});
  if (!message) return std::nullopt;
  return Parcel{{.follows = known.count - 1}, room.first(message->size())};
}

// Returns nothing if `t` must be sent whole. Also notes the transfer and its lag for the next
// update.
std::optional<Parcel> WindowMemory::pack_put_or_get(Key copy, const TensorView& t,
                                                    const Codec& codec, double weight) {
  if (own_.updated) forget_outgoing();
  const Key lag{Use::kLag, copy.second};
  transfers_[{Use::kOut, copy.second}] = {weight, consensus_rate(codec, x_.shape())};
  cells_.erase(lag);
  if (codec.exact()) return std::nullopt;
  // Destinations that got the same tensors have equal copies, as the seed depends only on the
  // count.
  const std::uint64_t count = cell(copy).count;
  auto parcel = pack_difference(copy, {t}, count == 0 ? Codec() : codec, random_word(seed_, count));
  if (!parcel) return std::nullopt;
  weighted_sum(cell(lag).values(), {{t}, {cell(copy).values(), -1}});
  parcel->tag.weight = weight;
  return parcel;
}

std::optional<Parcel> WindowMemory::pack_with_feedback(const TensorView& t, Delivery& delivery) {
  const Array owed = zeros();
  weighted_sum(owed.view(), {{t, delivery.weight}, {cell({Use::kOwed, delivery.peer}).values()}});
  const Buffer values = encoded(owed.view(), delivery.codec);
  decode(values.bytes(), scratch());
  weighted_sum(owed.view(), {{owed.view()}, {scratch(), -1}});
  if (!all_finite(owed.view())) return std::nullopt;
  delivery.owed = owed;
  return Parcel{{}, values};
}

// A lossy accumulate under push-sum tracks t / p, which settles, and not t, which never does. It
// hands over a share of the copy, and whatever that lacks stays behind in t.
std::vector<Parcel> WindowMemory::pack(const TensorView& t, std::vector<Delivery>& deliveries,
                                       bool adds) {
  std::map<std::string, Buffer> whole;
  std::vector<Parcel> parcels;
  for (Delivery& delivery : deliveries) {
    const Codec& codec = delivery.codec;
    const Key sent{Use::kSent, delivery.peer};
    std::optional<Parcel> parcel;
    if (!adds) {
      parcel = pack_put_or_get(sent, t, codec, delivery.weight);
    } else if (codec.exact() && !cells_.contains({Use::kOwed, delivery.peer})) {
      // It goes whole.
    } else if (!push_sum_) {
      parcel = pack_with_feedback(t, delivery);
    } else if (own_.p != 0) {
      parcel = pack_difference(sent, {t, 1 / own_.p}, codec, random_word(seed_, own_.draws++));
      if (parcel) parcel->tag.weight = delivery.weight * delivery.rate * own_.p;
    }
    if (!parcel) {
      const Codec exact = codec.exact() ? codec : Codec();
      if (!whole.contains(exact.name())) whole[exact.name()] = encoded(t, exact);
      parcel = {{.weight = delivery.weight}, whole[exact.name()]};
    }
    const bool tracks_ratio = adds && parcel->tag.follows != Parcel::kWhole;
    if (push_sum_) parcel->tag.p = tracks_ratio ? parcel->tag.weight : delivery.weight * own_.p;
    delivery.tag = parcel->tag;
    parcels.push_back(std::move(*parcel));
  }
  return parcels;
}

void WindowMemory::settle(const TensorView& t, double self_weight,
                          std::vector<Delivery>& deliveries, bool adds) {
  const bool conserves = adds && push_sum_;
  std::vector<Summand> kept{{t, self_weight}};
  double p_given = 0;
  for (Delivery& delivery : deliveries) {
    const Key sent{Use::kSent, delivery.peer};
    const bool by_copy = delivery.tag.follows != Parcel::kWhole;
    if (conserves && (by_copy || !delivery.arrived)) kept[0].weight += delivery.weight;
    if (!delivery.arrived) {
      cells_.erase(sent);
      if (adds) continue;
      cells_.erase({Use::kLag, delivery.peer});
      transfers_.erase({Use::kOut, delivery.peer});
    } else if (delivery.owed && delivery.codec.exact()) {
      cells_.erase({Use::kOwed, delivery.peer});
    } else if (delivery.owed) {
      cell({Use::kOwed, delivery.peer}).reference = *delivery.owed;
    } else if (conserves && by_copy) {
      kept.push_back({cell(sent).values(), -delivery.tag.weight});
      p_given += delivery.tag.p;
    }
  }
  if (!conserves && !std::ranges::all_of(deliveries, &Delivery::arrived)) return;
  if (kept.size() > 1 || kept[0].weight != 1) weighted_sum(here(t), kept);
  if (push_sum_) own_.p = kept[0].weight * own_.p - p_given;
  if (!adds && self_weight != 1 && t.aliases(x_)) own_.scale = self_weight;
}

void WindowMemory::take(int source, const Parcel& parcel, const Codec& codec, bool adds) {
  store({Use::kReceived, source}, parcel, codec, adds);
}

void WindowMemory::store(Key key, const Parcel& parcel, const Codec& codec, bool adds) {
  const int source = key.second;
  const auto [weight, p, follows] = parcel.tag;
  decode_into(parcel.values.bytes(), scratch());
  const TensorView* values = &scratch();
  if (follows != Parcel::kWhole) {
    Cell& known = cell(key);
    if (!known.apply(follows, scratch())) {
      throw MismatchError(cat("ranks disagree about what rank ", source, " has sent to a window: ",
                              "all must load its state from the same moment"));
    }
    values = &known.values();
  }
  Cell& slot = cell({Use::kSlot, source});
  weighted_sum(slot.values(), {{*values, weight}, {slot.values(), adds ? 1.0 : 0.0}});
  slot.p = adds ? slot.p + p : p;
  ++slot.count;
  Transfer& last = transfers_[{Use::kIn, source}];
  last =
      adds ? Transfer{last.weight + weight} : Transfer{weight, consensus_rate(codec, x_.shape())};
}

std::uint64_t WindowMemory::fetched_from(int source) const {
  const auto found = cells_.find({Use::kFetched, source});
  return found != cells_.end() ? found->second.count : 0;
}

Parcel WindowMemory::pack_for_reader(int reader, const Codec& codec, std::uint64_t fetched) {
  const Key served{Use::kServed, reader};
  if (!codec.exact() && cell(served).count != fetched) cells_.erase(served);
  std::optional<Parcel> parcel = pack_put_or_get(served, x_, codec, 1);
  if (!parcel) parcel = {{}, encoded(x_, codec.exact() ? codec : Codec())};
  parcel->tag.p = push_sum_ ? own_.p : 0;
  return *parcel;
}

void WindowMemory::take_fetched(const Delivery& wanted, Parcel parcel) {
  parcel.tag.weight = wanted.weight;
  parcel.tag.p *= wanted.weight;
  store({Use::kFetched, wanted.peer}, parcel, wanted.codec, /*adds=*/false);
}

void WindowMemory::forget_outgoing() {
  std::erase_if(cells_, [](const auto& entry) { return entry.first.first == Use::kLag; });
  std::erase_if(transfers_, [](const auto& entry) { return entry.first.first == Use::kOut; });
  own_.scale = 1;
  own_.updated = false;
}

// Multiplies each slot's weight by its rate, and gives the rest of the slots' share to x.
topology::Round WindowMemory::damped(topology::Round round) const {
  double total = 0;
  double withheld = 0;
  for (auto& [source, weight] : round.src) {
    const Transfer& last = transfers_.at({Use::kIn, source});
    total += std::abs(weight * last.weight);
    withheld += std::abs(weight * last.weight) * (1 - last.rate);
    weight *= last.rate;
  }
  if (withheld > 0) round.self_weight += withheld / total * (1 / own_.scale - round.self_weight);
  return round;
}

// The destinations together take the share of x that this rank does not keep. How they divide it
// matters only if their copies differ, and the weights are then assumed to be symmetric or equal.
std::vector<Summand> WindowMemory::lags(const topology::Round& round) const {
  const std::map<Key, Transfer> sent(transfers_.lower_bound({Use::kOut, 0}), transfers_.end());
  const bool mutual = std::ranges::all_of(
      sent, [&](const auto& entry) { return round.src.contains(entry.first.second); });
  std::vector<Summand> terms;
  double total = 0;
  for (const auto& [key, last] : sent) {
    const double share = std::abs(last.weight * (mutual ? round.src.at(key.second) : 1));
    total += share;
    if (const auto lag = cells_.find({Use::kLag, key.second}); lag != cells_.end() && share > 0)
      terms.push_back({lag->second.values(), share * last.rate});
  }
  for (Summand& term : terms) term.weight *= (1 - own_.scale * round.self_weight) / total;
  return terms;
}

void WindowMemory::update(const UpdateOptions& options, bool by_topology) {
  // An update that keeps all of x, or none of it, reads the slots as they are.
  const double kept = own_.scale * options.round->self_weight;
  const bool averages = kept < 1 && (kept > 0 || (by_topology && own_.scale > 0));
  const topology::Round round = averages ? damped(*options.round) : *options.round;
  std::vector<Summand> terms{{x_, round.self_weight}};
  double p = round.self_weight * own_.p;
  for (const auto& [source, weight] : round.src) {
    const Cell& slot = cell({Use::kSlot, source});
    terms.push_back({slot.values(), weight});
    p += weight * slot.p;
  }
  if (averages) std::ranges::copy(lags(*options.round), std::back_inserter(terms));
  const TensorView out = options.out.value_or(x_);
  weighted_sum(here(out), terms);
  own_.updated = true;
  if (!options.out || out.aliases(x_)) {
    if (push_sum_) own_.p = p;
    forget_outgoing();
  }
  for (const auto& [source, weight] : round.src) {
    Cell& slot = cell({Use::kSlot, source});
    slot.count = 0;
    if (!options.reset) continue;
    clear(slot.values());
    slot.p = 0;
    transfers_[{Use::kIn, source}] = {.weight = 0};
  }
}

std::string WindowMemory::name_of(Key key) {
  constexpr const char* kUses[] = {"slot", "sent", "received", "served", "fetched",
                                   "owed", "lag",  "in",       "out"};
  return cat(kUses[static_cast<int>(key.first)], " ", key.second);
}

WindowMemory::Key WindowMemory::key_of(const std::string& name) {
  const int peer = static_cast<int>(parse_integer(name.substr(name.find(' ') + 1)).value_or(-1));
  for (int use = 0; use <= static_cast<int>(Use::kOut); ++use) {
    if (const Key key{static_cast<Use>(use), peer}; name_of(key) == name) return key;
  }
  throw DecodeError("the state does not come from a window");
}

StateDict WindowMemory::state_dict() const {
  StateDict state{seed_, {}};
  state.streams["own"] =
      begin_record(own_.p, own_.draws).put(own_.scale).put<std::uint8_t>(own_.updated).take();
  for (const auto& [key, cell] : cells_) {
    state.streams[name_of(key)] =
        begin_record(cell.p, cell.count).put_bytes(encode(cell.values(), {})).take();
  }
  for (const auto& [key, transfer] : transfers_)
    state.streams[name_of(key)] = begin_record(0, 0).put(transfer).take();
  return state;
}

void WindowMemory::load_state_dict(const StateDict& state) {
  if (!state.streams.contains("own")) throw DecodeError("the state does not come from a window");
  Own own;
  std::map<Key, Cell> cells;
  std::map<Key, Transfer> transfers;
  for (const auto& [name, record] : state.streams) {
    ByteReader reader(record, "state of a window");
    reader.expect_format(kMagic, kVersion);
    reader.get<std::uint32_t>();
    const auto p = reader.get<double>();
    const auto count = reader.get<std::uint64_t>();
    if (name == "own") {
      own = {p, count};
      if (reader.rest().empty()) continue;
      own.scale = reader.get<double>();
      own.updated = reader.get<std::uint8_t>() != 0;
    } else if (const Key key = key_of(name); key.first >= Use::kIn) {
      transfers[key] = reader.get<Transfer>();
    } else {
      decode_into(reader.rest(),
                  cells.emplace(key, Cell{{zeros(), count}, p}).first->second.values());
      if (key.first == Use::kSlot) transfers.try_emplace({Use::kIn, key.second});
    }
  }
  const auto sources = [](const std::map<Key, Cell>& some) {
    std::vector<int> ranks;
    for (const auto& [key, cell] : some) {
      if (key.first == Use::kSlot) ranks.push_back(key.second);
    }
    return ranks;
  };
  if (sources(cells) != sources(cells_))
    throw std::invalid_argument("the state is for other sources: load each rank's own");
  cells_ = std::move(cells);
  seed_ = state.seed;
  own_ = own;
  transfers_ = std::move(transfers);
}

}  // namespace thinwire::gossip
