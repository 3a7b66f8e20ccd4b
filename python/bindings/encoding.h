#pragma once

// Helpers that the bindings of Thinwire's encoded format and of hivemind's format share.

#include "bindings.h"

namespace thinwire::python {

/// Runs an encoder without the GIL. `write(space)` must encode into `space`, and return the part
/// that it used. If `out` is None, the result is a new bytes object of at most `max_size` bytes.
/// Otherwise the encoder writes into `out`, and the result is the number of bytes used.
template <class Write>
nb::object encode_into(nb::handle out, std::size_t max_size, Write write,
                       Place allowed_place = {}) {
  const auto run = [&](std::span<std::byte> space) {
    const nb::gil_scoped_release unlocked;
    return static_cast<Py_ssize_t>(write(space).size());
  };
  if (!out.is_none()) {
    const TensorRef space = TensorRef::from(out);
    space.view.check_writable();
    return nb::int_(run(space.bytes(allowed_place)));
  }
  nb::object bytes =
      nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(max_size)));
  if (!bytes.is_valid()) throw nb::python_error();
  const Py_ssize_t used =
      run({reinterpret_cast<std::byte*>(PyBytes_AsString(bytes.ptr())), max_size});
  PyObject* trimmed = bytes.release().ptr();
  if (_PyBytes_Resize(&trimmed, used) != 0) throw nb::python_error();
  return nb::steal(trimmed);
}

/// Calls `kDecode` without the GIL. With `kTakesDeviceBytes`, `data` may be on the device of `out`.
template <auto kDecode, bool kTakesDeviceBytes = false>
void decode_with(nb::handle data, nb::handle out) {
  const TensorRef input = TensorRef::from(data);
  const TensorRef output = TensorRef::from(out);
  const auto bytes = input.bytes(kTakesDeviceBytes ? output.view.place() : Place());
  const nb::gil_scoped_release unlocked;
  kDecode(bytes, output.view);
}

/// Binds one format's `split_chunks` and `ChunkJoiner`.
template <class Joiner, class Split>
void bind_chunks(nb::module_& module, Split split) {
  module.def(
      "split_chunks",
      [split](nb::handle data, std::size_t chunk_bytes) {
        const TensorRef whole = TensorRef::from(data);
        nb::list chunks;
        for (const auto& chunk : split(whole.bytes(), chunk_bytes)) {
          chunks.append(nb::bytes(chunk.data(), chunk.size()));
        }
        return chunks;
      },
      "data"_a.none(), "chunk_bytes"_a);
  nb::class_<Joiner>(module, "ChunkJoiner")
      .def(nb::init<>())
      .def(
          "add",
          [](Joiner& self, nb::handle chunk) -> nb::object {
            const auto whole = self.add(TensorRef::from(chunk).bytes());
            if (!whole) return nb::none();
            return nb::bytes(whole->data(), whole->size());
          },
          "chunk"_a.none())
      .def("finish", &Joiner::finish);
}

}  // namespace thinwire::python
