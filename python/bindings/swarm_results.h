#pragma once

// What a swarm returns, as the arguments of the package's dataclasses.

#include "bindings.h"
#include "thinwire/swarm/swarm.h"

namespace thinwire::python {

using PyVersion = std::tuple<double, std::uint64_t, std::uint64_t>;

inline nb::object bytes(std::span<const std::byte> bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}
inline nb::object bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
inline double seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

inline nb::object result_of(bool value) { return nb::bool_(value); }
inline nb::object result_of(PeerKind kind) { return nb::cast(kind); }
inline nb::object result_of(const std::string& words) { return text(words); }
inline nb::object result_of(const Buffer& buffer) { return bytes(buffer.bytes()); }
inline nb::object result_of(const Version& it) {
  return nb::make_tuple(it.work, it.step, it.lineage);
}
inline nb::object result_of(const EncodedPart& it) {
  return nb::make_tuple(it.tensor, it.index, it.part_size);
}

inline nb::object result_of(const SwarmStats& it) {
  return nb::make_tuple(it.rounds, it.bytes_sent, it.bytes_received);
}

inline nb::object result_of(const RoundMember& it) {
  return nb::make_tuple(it.id, it.weight, it.finite, it.auxiliary, it.share, bytes(it.note));
}

inline nb::object result_of(const PeerInfo& it) {
  const nb::dict progress;
  for (const auto& [key, of] : it.progress) {
    progress[text(key)] = nb::make_tuple(result_of(of.version), of.samples, of.samples_per_second,
                                         of.waiting, of.downloading, of.finishing);
  }
  return nb::make_tuple(it.id, text(it.address), it.kind, text(it.label), it.bytes_per_second,
                        result_of(it.stats), progress, seconds(it.age));
}

template <class Item>
nb::object result_of(const std::vector<Item>& items) {
  nb::list list;
  for (const Item& item : items) list.append(result_of(item));
  return nb::tuple(list);
}

inline nb::object result_of(const RoundReport& it) {
  return nb::make_tuple(result_of(it.encoded), result_of(it.replies), result_of(it.members),
                        it.version ? result_of(*it.version) : nb::none(), it.id, it.behind,
                        result_of(it.failures), seconds(it.search_time), seconds(it.failed_time),
                        seconds(it.exchange_time), it.bytes_sent, it.bytes_received);
}

inline nb::object result_of(const Listing& it) {
  nb::dict values;
  for (const auto& [subkey, value] : it.values) values[text(subkey)] = bytes(value);
  return values;
}

inline nb::object result_of(const Download& it) {
  return nb::make_tuple(it.snapshot, it.exhausted, it.donor, result_of(it.failures),
                        it.bytes_received, seconds(it.time));
}

}  // namespace thinwire::python
