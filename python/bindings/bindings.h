#pragma once

// The private extension module. The package around it adds defaults, types and documentation.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "thinwire/core/tensor.h"

namespace thinwire::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

/// Releases the GIL during a bound call.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// A Python tensor, whose memory stays valid while this lives. Destroy it with the GIL held.
struct TensorRef {
  /// Takes anything with DLPack or the buffer protocol, without a copy, or a pair of that and the
  /// number of its CUDA stream. Raises TypeError.
  static TensorRef from(nb::handle object);

  /// Raises TypeError unless the tensor is a plain array of bytes, on the host or else `beside`.
  std::span<std::byte> bytes(Place beside = {}) const;

  nb::ndarray<nb::ro> owner;
  TensorView view;
};

/// For text that need not be UTF-8, such as a path from `os.fsencode`.
inline std::string string_from(const nb::bytes& given) { return {given.c_str(), given.size()}; }

/// Replaces what is not UTF-8, as text from outside may not be.
inline nb::object text(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "replace");
}

/// Raises ValueError.
DType dtype_named(std::string_view name);

void bind_codec(nb::module_& module);
void bind_hivemind(nb::module_& module);
void bind_group(nb::module_& module);
void bind_cost_model(nb::module_& module);
void bind_joining(nb::module_& module);
void bind_carrier(nb::module_& module);
void bind_topology(nb::module_& module);
void bind_gossip(nb::module_& module);
void bind_store(nb::module_& module);
void bind_swarm(nb::module_& module);
void bind_trace(nb::module_& module);
/// Only in a build with the tests.
void bind_emulator(nb::module_& module);

}  // namespace thinwire::python
