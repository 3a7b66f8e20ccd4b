#pragma once

// The extension module `thinwire._core`, built with nanobind. It is private: the Python package
// adds defaults, types and documentation. Each .cpp file binds one part of the C++ library,
// module.cpp assembles them, and python/thinwire/_core.pyi declares the result.
//
// Three rules shape the bindings. Tensors are never copied: a `TensorRef` views their memory
// through DLPack or the buffer protocol, and `KeepAlive` (group.h) holds them until an asynchronous
// operation has finished. The event loop never takes the GIL: work that needs Python goes into a
// `WorkQueue`, which a Python thread drains. (Codecs that are written in Python are the exception:
// see core/blocking.h.) And a wait for an operation releases the GIL, but wakes regularly so that
// Ctrl-C works.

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
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

/// A reference to a Python tensor, which keeps its memory valid. Destroy it with the GIL held.
struct TensorRef {
  /// Views any object with DLPack or the buffer protocol, without a copy. Also takes the pair
  /// (DLPack capsule, CUDA stream as an integer). Raises TypeError for anything else.
  static TensorRef from(nb::handle object);

  /// Returns the tensor's bytes. Raises TypeError unless the tensor is a contiguous uint8 array
  /// with one dimension, either on the host or on the device of `allowed_place`.
  std::span<std::byte> bytes(Place allowed_place = {}) const;

  nb::ndarray<nb::ro> owner;
  TensorView view;
};

/// Copies Python bytes into a string, for text that need not be UTF-8, such as an encoded path.
inline std::string string_from(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Returns a Python str. Invalid UTF-8, which text from a peer or a file may hold, is replaced.
inline nb::object text(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "replace");
}

/// Returns the dtype with this name, such as "float32". Raises ValueError for an unknown name.
DType dtype_named(std::string_view name);

void bind_codec(nb::module_& module);
void bind_custom_codec(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_hivemind(nb::module_& module);
void bind_group(nb::module_& module);
void bind_cost_model(nb::module_& module);
void bind_updates(nb::module_& module);
void bind_joining(nb::module_& module);
void bind_carrier(nb::module_& module);
void bind_topology(nb::module_& module);
void bind_gossip(nb::module_& module);
void bind_store(nb::module_& module);
void bind_swarm(nb::module_& module);
void bind_trace(nb::module_& module);
/// Exists only in a build with the tests (tests/emulator/bindings.cpp).
void bind_emulator(nb::module_& module);

}  // namespace thinwire::python
