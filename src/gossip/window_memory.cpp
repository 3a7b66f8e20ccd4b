#include "gossip/window_memory.h"

#include <algorithm>
#include <cmath>

#include "codec/gpu/memory.h"
#include "collective/bodies.h"
#include "core/bytes.h"
#include "core/random.h"
#include "thinwire/codec/encode.h"
#include "transport/service.h"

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

// Returns the rest.
std::span<const std::byte> read_record(std::span<const std::byte> record, double& p,
                                       std::uint64_t& count) {
  ByteReader reader(record, "state of a window");
  reader.expect_format(kMagic, kVersion);
  reader.get<std::uint32_t>();
  p = reader.get<double>();
  count = reader.get<std::uint64_t>();
  return reader.rest();
}

}  // namespace

WindowMemory::WindowMemory(TensorView x, const std::vector<int>& sources,
                           const WindowOptions& options, std::uint64_t seed)
    : x_(std::move(x)), push_sum_(options.push_sum), seed_(seed) {
  for (const int source : sources) {
    const TensorView& slot = cell({Use::kSlot, source}).values();
    if (!options.zero_init) copy_values(slot.at(x_.place()), x_);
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
  return push_sum_ && p_ != 0 && std::abs(p_) < least;
}

Buffer WindowMemory::encoded(const TensorView& values, const Codec& codec) {
  return thinwire::encoded(here(values), codec, random_word(seed_, draws_++));
}

// Nothing, if the values are not finite: those go whole, and stay out of the copy.
std::optional<Parcel> WindowMemory::pack_difference(Key key, const Summand& values, Codec codec,
                                                    bool whole_first) {
  Cell& known = cell(key);
  if (known.count == 0 && whole_first) codec = Codec();
  const Buffer room = Service::allocate(encoded_size(scratch().dtype(), x_.shape(), codec));
  const auto message = known.encode(values, codec, random_word(seed_, draws_++), scratch(),
                                    {room.data(), room.size()});
  if (!message) return std::nullopt;
  return Parcel{{.follows = known.count - 1}, room.first(message->size())};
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
    const bool owes = adds && cells_.contains({Use::kOwed, delivery.peer});
    if (codec.exact() && !owes) {
      // It goes whole.
    } else if (!adds) {
      parcel = pack_difference(sent, {t}, codec, /*whole_first=*/true);
      if (parcel) parcel->tag.weight = delivery.weight;
    } else if (!push_sum_) {
      parcel = pack_with_feedback(t, delivery);
    } else if (p_ != 0) {
      parcel = pack_difference(sent, {t, 1 / p_}, codec, /*whole_first=*/false);
      if (parcel) parcel->tag.weight = delivery.weight * delivery.rate * p_;
    }
    if (!parcel) {
      const Codec exact = codec.exact() ? codec : Codec();
      if (!whole.contains(exact.name())) whole[exact.name()] = encoded(t, exact);
      parcel = {{.weight = delivery.weight}, whole[exact.name()]};
    }
    const bool tracks_ratio = adds && parcel->tag.follows != Parcel::kWhole;
    if (push_sum_) parcel->tag.p = tracks_ratio ? parcel->tag.weight : delivery.weight * p_;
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
  if (push_sum_) p_ = kept[0].weight * p_ - p_given;
}

void WindowMemory::take(int source, const Parcel& parcel, bool adds) {
  store(source, {Use::kReceived, source}, parcel, adds);
}

void WindowMemory::store(int source, Key key, const Parcel& parcel, bool adds) {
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
}

std::uint64_t WindowMemory::fetched_from(int source) const {
  const auto found = cells_.find({Use::kFetched, source});
  return found != cells_.end() ? found->second.count : 0;
}

Parcel WindowMemory::pack_for_reader(int reader, const Codec& codec, std::uint64_t fetched) {
  std::optional<Parcel> parcel;
  if (const Key served{Use::kServed, reader}; !codec.exact()) {
    if (cell(served).count != fetched) cells_.erase(served);
    parcel = pack_difference(served, {x_}, codec, /*whole_first=*/true);
  }
  if (!parcel) parcel = {{}, encoded(x_, codec.exact() ? codec : Codec())};
  parcel->tag.p = push_sum_ ? p_ : 0;
  return *parcel;
}

void WindowMemory::take_fetched(int source, Parcel parcel, double weight) {
  parcel.tag.weight = weight;
  parcel.tag.p *= weight;
  store(source, {Use::kFetched, source}, parcel, /*adds=*/false);
}

void WindowMemory::update(const topology::Round& round, bool reset,
                          const std::optional<TensorView>& out) {
  std::vector<Summand> terms{{x_, round.self_weight}};
  double p = round.self_weight * p_;
  for (const auto& [source, weight] : round.src) {
    const Cell& slot = cell({Use::kSlot, source});
    terms.push_back({slot.values(), weight});
    p += weight * slot.p;
  }
  weighted_sum(here(out.value_or(x_)), terms);
  if (push_sum_ && (!out || out->aliases(x_))) p_ = p;
  for (const auto& [source, weight] : round.src) {
    Cell& slot = cell({Use::kSlot, source});
    slot.count = 0;
    if (!reset) continue;
    clear(slot.values());
    slot.p = 0;
  }
}

std::string WindowMemory::name_of(Key key) {
  constexpr const char* kUses[] = {"slot", "sent", "received", "served", "fetched", "owed"};
  return cat(kUses[static_cast<int>(key.first)], " ", key.second);
}

StateDict WindowMemory::state_dict() const {
  StateDict state{seed_, {{"own", begin_record(p_, draws_).take()}}};
  for (const auto& [key, cell] : cells_) {
    state.streams[name_of(key)] =
        begin_record(cell.p, cell.count).put_bytes(encode(cell.values(), {})).take();
  }
  return state;
}

void WindowMemory::load_state_dict(const StateDict& state) {
  std::optional<std::pair<double, std::uint64_t>> own;
  std::map<Key, Cell> cells;
  for (const auto& [name, record] : state.streams) {
    if (name == "own") {
      own.emplace();
      read_record(record, own->first, own->second);
      continue;
    }
    Key key{Use::kSlot, parse_integer(name.substr(name.find(' ') + 1)).value_or(-1)};
    while (key.first != Use::kOwed && name_of(key) != name)
      key.first = static_cast<Use>(static_cast<int>(key.first) + 1);
    if (name_of(key) != name) throw DecodeError("the state does not come from a window");
    Cell& loaded = cells.emplace(key, Cell{{zeros()}}).first->second;
    decode_into(read_record(record, loaded.p, loaded.count), loaded.values());
  }
  if (!own) throw DecodeError("the state does not come from a window");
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
  std::tie(p_, draws_) = *own;
}

}  // namespace thinwire::gossip
