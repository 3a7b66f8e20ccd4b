#pragma once

// What the bindings of our encoded form and of hivemind's share.

#include "bindings.h"

namespace thinwire::python {

/// Has `write(space)`, which returns the part that it used, fill `out`, and returns that part's
/// size. If `out` is None, it returns new bytes, of which there are at most `bound`.
template <class Write>
nb::object fill(nb::handle out, std::size_t bound, Write write, Place beside = {}) {
  const auto run = [&](std::span<std::byte> space) {
    const nb::gil_scoped_release unlocked;
    return static_cast<Py_ssize_t>(write(space).size());
  };
  if (!out.is_none()) {
    const TensorRef space = TensorRef::from(out);
    space.view.check_writable();
    return nb::int_(run(space.bytes(beside)));
  }
  nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bound)));
  if (!bytes.is_valid()) throw nb::python_error();
  const Py_ssize_t used = run({reinterpret_cast<std::byte*>(PyBytes_AsString(bytes.ptr())), bound});
  PyObject* trimmed = bytes.release().ptr();
  if (_PyBytes_Resize(&trimmed, used) != 0) throw nb::python_error();
  return nb::steal(trimmed);
}

template <auto kDecode, bool kTakesDeviceBytes = false>
void decode_with(nb::handle data, nb::handle out) {
  const TensorRef input = TensorRef::from(data);
  const TensorRef output = TensorRef::from(out);
  const auto bytes = input.bytes(kTakesDeviceBytes ? output.view.place() : Place());
  const nb::gil_scoped_release unlocked;
  kDecode(bytes, output.view);
}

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
