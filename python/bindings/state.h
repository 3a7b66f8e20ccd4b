#pragma once

// Converts a `StateDict` to and from its Python form: the seed, and each stream's bytes by key.

#include <nanobind/stl/map.h>

#include "bindings.h"
#include "thinwire/codec/streams.h"

namespace thinwire::python {

using Objects = std::map<std::string, nb::object>;

inline std::tuple<std::uint64_t, Objects> to_python(const StateDict& state) {
  Objects records;
  for (const auto& [key, record] : state.streams) {
    records.emplace(key, nb::bytes(record.data(), record.size()));
  }
  return {state.seed, records};
}

inline StateDict from_python(std::uint64_t seed, const Objects& records) {
  StateDict state{.seed = seed};
  for (const auto& [key, object] : records) {
    const TensorRef record = TensorRef::from(object);
    state.streams[key].assign(record.bytes().begin(), record.bytes().end());
  }
  return state;
}

}  // namespace thinwire::python
