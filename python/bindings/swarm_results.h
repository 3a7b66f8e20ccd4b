#pragma once

// Converts a swarm's results to Python. A struct becomes a tuple, from which the Python package
// builds the matching dataclass.

#include "bindings.h"
#include "thinwire/swarm/swarm.h"

namespace thinwire::python {

/// A `Version` as (work, step, lineage).
using PyVersion = std::tuple<double, std::uint64_t, std::uint64_t>;

inline nb::object bytes(std::span<const std::byte> bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}
inline nb::object bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
inline double seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

inline nb::object to_object(bool value) { return nb::bool_(value); }
inline nb::object to_object(PeerKind kind) { return nb::cast(kind); }
inline nb::object to_object(const std::string& value) { return text(value); }
inline nb::object to_object(const Buffer& buffer) { return bytes(buffer.bytes()); }
inline nb::object to_object(const Version& result) {
  return nb::make_tuple(result.work, result.step, result.lineage);
}
inline nb::object to_object(const EncodedPart& result) {
  return nb::make_tuple(result.tensor, result.index, result.part_size);
}

inline nb::object to_object(const SwarmStats& result) {
  return nb::make_tuple(result.rounds, result.bytes_sent, result.bytes_received);
}

inline nb::object to_object(const RoundMember& result) {
  return nb::make_tuple(result.id, result.weight, result.finite, result.auxiliary, result.share,
                        bytes(result.note));
}

inline nb::object to_object(const PeerInfo& result) {
  const nb::dict progress;
  for (const auto& [key, entry] : result.progress) {
    progress[text(key)] =
        nb::make_tuple(to_object(entry.version), entry.samples, entry.samples_per_second,
                       entry.waiting, entry.downloading, entry.finishing);
  }
  return nb::make_tuple(result.id, text(result.address), result.kind, text(result.label),
                        result.bytes_per_second, to_object(result.stats), progress,
                        seconds(result.age));
}

template <class Item>
nb::object to_object(const std::vector<Item>& items) {
  nb::list list;
  for (const Item& item : items) list.append(to_object(item));
  return nb::tuple(list);
}

inline nb::object to_object(const RoundReport& result) {
  return nb::make_tuple(
      to_object(result.encoded), to_object(result.replies), to_object(result.members),
      result.version ? to_object(*result.version) : nb::none(), result.id, result.behind,
      to_object(result.failures), seconds(result.search_time), seconds(result.failed_time),
      seconds(result.exchange_time), result.bytes_sent, result.bytes_received);
}

inline nb::object to_object(const Listing& result) {
  nb::dict values;
  for (const auto& [subkey, value] : result.values) values[text(subkey)] = bytes(value);
  return values;
}

inline nb::object to_object(const Download& result) {
  return nb::make_tuple(result.snapshot, result.exhausted, result.donor, to_object(result.failures),
                        result.bytes_received, seconds(result.time));
}

}  // namespace thinwire::python
