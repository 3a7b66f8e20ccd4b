#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>

#include <mutex>

#include "bindings.h"
#include "thinwire/codec/encode.h"
#include "thinwire/codec/instruction_set.h"

namespace thinwire::python {
namespace {

using namespace nb::literals;

// Encodes into `out` and returns how many bytes that took, or, if it is None, returns new bytes.
template <class Encode>
nb::object encode_with(nb::handle x, const Codec& codec, nb::handle out, Encode encode) {
  const Borrowed input = Borrowed::from(x);
  const auto run = [&](std::span<std::byte> space) {
    const nb::gil_scoped_release unlocked;
    return encode(input.view, space).size();
  };
  if (!out.is_none()) {
    const Borrowed space = Borrowed::from(out);
    space.view.check_writable();
    return nb::int_(run(space.bytes()));
  }
  const std::size_t size = encoded_size(input.view.dtype(), input.view.shape(), codec);
  nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!bytes.is_valid()) throw nb::python_error();
  run({reinterpret_cast<std::byte*>(PyBytes_AsString(bytes.ptr())), size});
  return bytes;
}

// Without the GIL, two Python threads could be in one encoder at once.
struct SharedEncoder : Encoder {
  using Encoder::Encoder;
  std::mutex mutex;
};

using Records = std::map<std::string, nb::bytes>;

std::tuple<std::uint64_t, Records> to_python(const StateDict& state) {
  Records records;
  for (const auto& [key, record] : state.streams) {
    records.emplace(key, nb::bytes(record.data(), record.size()));
  }
  return {state.seed, records};
}

StateDict from_python(std::uint64_t seed, const std::map<std::string, nb::object>& records) {
  StateDict state{.seed = seed};
  for (const auto& [key, object] : records) {
    const Borrowed record = Borrowed::from(object);
    state.streams[key].assign(record.bytes().begin(), record.bytes().end());
  }
  return state;
}

void bind_formats(nb::module_& module) {
  nb::class_<Codec>(module, "Codec",
                    "A parsed codec string: ``NAME[:option=value,...][+ef]``. Immutable.")
      .def(nb::init<std::string_view>(), "text"_a)
      .def_prop_ro("name", &Codec::name, "The canonical string.")
      .def_prop_ro("has_feedback", &Codec::has_feedback)
      .def(
          "__eq__", [](const Codec& a, const Codec& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Codec& codec) { return nb::hash(nb::cast(codec.name())); })
      .def("__str__", &Codec::name)
      .def("__repr__", [](const Codec& codec) { return "Codec('" + codec.name() + "')"; })
      .def("__reduce__", [](const Codec& codec) {
        return nb::make_tuple(nb::type<Codec>(), nb::make_tuple(codec.name()));
      });
  module.def("codec_names", codec_names, "Every name that a codec string may start with.");
  module.def("instruction_sets", instruction_sets, "The kernels that this CPU runs, best first.");
  module.def("instruction_set", instruction_set, "The kernels in use.");
  module.def("set_instruction_set", set_instruction_set, "name"_a,
             "Choose the kernels, for a test or a benchmark. All give the same bytes.");
}

void bind_tensors(nb::module_& module) {
  module.def(
      "describe",
      [](nb::handle x) {
        const Borrowed tensor = Borrowed::from(x);
        return std::tuple(dtype_name(tensor.view.dtype()), tensor.view.shape());
      },
      "x"_a.none());
  module.def(
      "encoded_size",
      [](nb::handle x, const Codec& codec) {
        const Borrowed tensor = Borrowed::from(x);
        return encoded_size(tensor.view.dtype(), tensor.view.shape(), codec);
      },
      "x"_a.none(), "codec"_a);
  module.def(
      "encode",
      [](nb::handle x, const Codec& codec, nb::handle out, std::optional<std::uint64_t> seed) {
        return encode_with(x, codec, out, [&](const TensorView& view, std::span<std::byte> space) {
          return encode(view, codec, space, seed);
        });
      },
      "x"_a.none(), "codec"_a, "out"_a.none(), "seed"_a.none());
  module.def(
      "inspect",
      [](nb::handle data) {
        const EncodedInfo info = inspect(Borrowed::from(data).bytes());
        return std::tuple(dtype_name(info.dtype), info.shape);
      },
      "data"_a.none());
  module.def(
      "decode",
      [](nb::handle data, nb::handle out) {
        const Borrowed input = Borrowed::from(data);
        const Borrowed output = Borrowed::from(out);
        const auto bytes = input.bytes();
        const nb::gil_scoped_release unlocked;
        decode(bytes, output.view);
      },
      "data"_a.none(), "out"_a);
}

void bind_state(nb::module_& module) {
  using Objects = std::map<std::string, nb::object>;
  nb::class_<SharedEncoder>(module, "Encoder")
      .def(nb::init<Codec, std::uint64_t>())
      .def(
          "encode",
          [](SharedEncoder& self, nb::handle x, nb::handle out) {
            return encode_with(x, self.codec(), out, [&](const TensorView& view, auto space) {
              const std::lock_guard lock(self.mutex);
              return self.encode(view, space);
            });
          },
          "x"_a.none(), "out"_a.none())
      .def("save", [](const SharedEncoder& self) { return to_python(self.state_dict()); })
      .def("load", [](SharedEncoder& self, std::uint64_t seed, const Objects& records) {
        self.load_state_dict(from_python(seed, records));
      });

  nb::class_<Streams::Mark>(module, "Mark").def("save", [](const Streams::Mark& self) {
    return to_python(self.state_dict());
  });
  nb::class_<Streams>(module, "Streams")
      .def(nb::init<std::uint64_t, int, int>())
      .def("mark", &Streams::mark)
      .def("rewind", &Streams::rewind)
      .def("load", [](Streams& self, std::uint64_t seed, const Objects& records, bool residuals) {
        self.load_state_dict(from_python(seed, records), residuals);
      });
}

}  // namespace

void bind_codec(nb::module_& module) {
  bind_formats(module);
  bind_tensors(module);
  bind_state(module);
}

}  // namespace thinwire::python
