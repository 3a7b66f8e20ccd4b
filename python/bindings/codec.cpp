// Binds codecs, the encoding and decoding of single tensors, and codec state.

#include "bindings.h"
#include "codec/envelope.h"
#include "codec/low_rank/factors.h"
#include "encoding.h"
#include "state.h"
#include "thinwire/codec/chunked.h"
#include "thinwire/codec/encode.h"
#include "thinwire/codec/instruction_set.h"

namespace thinwire::python {
namespace {

// Views a uint16 array as bfloat16. This is for callers without PyTorch, as NumPy has no such
// dtype.
nb::ndarray<> as_bfloat16(nb::handle array) {
  const auto words = nb::cast<nb::ndarray<std::uint16_t, nb::c_contig>>(array, /*convert=*/false);
  const std::vector<std::size_t> shape(words.shape_ptr(), words.shape_ptr() + words.ndim());
  const nb::dlpack::dtype dtype{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
  return {words.data(), shape.size(), shape.data(), array, nullptr, dtype, nb::device::cpu::value};
}

void bind_formats(nb::module_& module) {
  nb::class_<Codec>(
      module, "Codec",
      "A parsed codec string: a compression format, with or without error feedback.\n\n"
      "Codecs are immutable, hashable and picklable. Equal codecs have equal names.\n\n"
      "Args:\n"
      "    text: ``NAME[:option=value,...][+ef[:option=value,...]]``.\n"
      "        ``codec_names()`` lists the names.\n\n"
      "Raises:\n"
      "    ValueError: If the string is malformed, or has an unknown name or option.")
      .def(nb::init<std::string_view>(), "text"_a)
      .def_prop_ro("name", &Codec::name, "The canonical codec string.")
      .def_prop_ro("_exact", &Codec::exact)
      .def_prop_ro("_adaptive", &Codec::adaptive)
      .def_prop_ro("has_feedback", &Codec::has_feedback, "Whether the codec uses error feedback.")
      .def_prop_ro("remembers", &Codec::remembers,
                   "Whether one call's values affect the next call's result.\n\n"
                   "This holds with error feedback, and for ``lowrank`` with a warm start.")
      .def_prop_ro("error_budget", &Codec::error_budget,
                   "The error budget of ``auto``, or None for any other codec.\n\n"
                   "It is the largest squared error allowed, relative to the values' squared norm.")
      .def(
          "_for_dtype",
          [](const Codec& codec, std::string_view dtype) {
            return codec.for_dtype(dtype_named(dtype));
          },
          "dtype"_a, "The codec that applies: integers and booleans always travel as they are.")
      .def("_with_columns", &Codec::with_columns, "columns"_a,
           "The same codec, except that ``lowrank`` gets this many columns if it was given none.")
      .def(
          "ratio",
          [](const Codec& codec, std::string_view dtype) {
            return codec.ratio(dtype_named(dtype));
          },
          "dtype"_a = "float32",
          "Estimate the encoded size as a fraction of the original size.\n\n"
          "The estimate leaves out headers and scales. For ``lowrank`` it assumes a square\n"
          "matrix, by default with 1024 columns.\n\n"
          "Args:\n"
          "    dtype: The name of the tensor's dtype.\n\n"
          "Returns:\n"
          "    The encoded size divided by the original size.\n\n"
          "Raises:\n"
          "    ValueError: If ``dtype`` is not the name of a supported dtype.")
      .def(
          "__eq__", [](const Codec& a, const Codec& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Codec& codec) { return nb::hash(nb::cast(codec.name())); })
      .def("__str__", &Codec::name)
      .def("__repr__", [](const Codec& codec) { return "Codec('" + codec.name() + "')"; })
      .def("__reduce__", [](const Codec& codec) {
        return nb::make_tuple(nb::type<Codec>(), nb::make_tuple(codec.name()));
      });
  module.def("codec_names", codec_names,
             "List the codecs.\n\n"
             "Returns:\n"
             "    Every name that a codec string may start with. Registered names come last.");
  module.def("instruction_sets", instruction_sets,
             "List the instruction sets whose kernels this build has and this CPU runs.\n\n"
             "Returns:\n"
             "    Their names, best first. The last is always ``scalar``.");
  module.def("instruction_set", instruction_set,
             "Report which instruction set the CPU kernels use.\n\n"
             "Returns:\n"
             "    Its name: the best available, unless ``set_instruction_set`` chose another.");
  module.def("set_instruction_set", set_instruction_set, "name"_a,
             "Choose the instruction set of the CPU kernels, for a test or a benchmark.\n\n"
             "All instruction sets give the same bytes. The choice applies to the whole\n"
             "process, so make it while nothing is being encoded or decoded.\n\n"
             "Args:\n"
             "    name: One of ``instruction_sets()``.\n\n"
             "Raises:\n"
             "    ValueError: If ``name`` is not one of those.");
}

void bind_tensors(nb::module_& module) {
  module.def(
      "describe",
      [](nb::handle x) {
        const TensorRef tensor = TensorRef::from(x);
        return std::tuple(dtype_name(tensor.view.dtype()), tensor.view.shape());
      },
      "x"_a.none());
  module.def("check_writable", [](nb::handle x) { TensorRef::from(x).view.check_writable(); });
  module.def("extent", [](nb::handle x) {
    const auto [begin, end] = TensorRef::from(x).view.extent();
    return std::tuple(begin, end);
  });
  module.def("device_of", [](nb::handle x) { return TensorRef::from(x).view.place().device; });
  module.def(
      "encoded_size",
      [](nb::handle x, const Codec& codec) {
        const TensorRef tensor = TensorRef::from(x);
        return encoded_size(tensor.view.dtype(), tensor.view.shape(), codec);
      },
      "x"_a.none(), "codec"_a);
  module.def(
      "encode",
      [](nb::handle x, const Codec& codec, nb::handle out, std::optional<std::uint64_t> seed) {
        const TensorRef input = TensorRef::from(x);
        return encode_into(
            out, encoded_size(input.view.dtype(), input.view.shape(), codec),
            [&](auto space) { return encode(input.view, codec, space, seed); }, input.view.place());
      },
      "x"_a.none(), "codec"_a, "out"_a.none(), "seed"_a.none());
  module.def(
      "encode_next",
      [](nb::handle x, const Codec& codec, nb::handle out, Streams& streams, float loss_scale) {
        const TensorRef input = TensorRef::from(x);
        // Scaling may change the codec's name, and so the encoded size.
        const Codec scaled = codec.scaled(loss_scale);
        return encode_into(
            out, encoded_size(input.view.dtype(), input.view.shape(), scaled),
            [&](auto space) {
              return encode_next(input.view, codec, space, streams, "", loss_scale);
            },
            input.view.place());
      },
      "x"_a.none(), "codec"_a, "out"_a.none(), "streams"_a, "loss_scale"_a);
  module.def("next_codec",
             [](nb::handle x, const Codec& codec, const Streams& streams, const std::string& key) {
               return next_codec(TensorRef::from(x).view, codec, streams, key);
             });
  module.def(
      "inspect",
      [](nb::handle data) {
        const EncodedInfo info = inspect(TensorRef::from(data).bytes());
        return std::tuple(dtype_name(info.dtype), info.shape);
      },
      "data"_a.none());
  module.def("decode", decode_with<decode, true>, "data"_a.none(), "out"_a);
  module.def("as_bfloat16", as_bfloat16);
  bind_chunks<ChunkJoiner>(module, split_chunks);
}

// Returns a factor of "lowrank", with a column for each rank.
auto to_array(const low_rank::Panels& panels) {
  low_rank::Matrix transposed(panels.rows(), panels.columns());
  panels.copy_to(transposed, 0, panels.columns());
  const auto stride = static_cast<std::int64_t>(transposed.all().stride);
  return nb::ndarray<nb::numpy, float>(transposed.all().data, {panels.columns(), panels.rows()}, {},
                                       {1, stride})
      .cast(nb::rv_policy::copy);
}

// What `thinwire.unpack` needs.
void bind_payloads(nb::module_& module) {
  module.def(
      "payload_of",
      [](nb::handle data) {
        const TensorRef input = TensorRef::from(data);
        const Envelope envelope = Envelope::open(input.bytes());
        envelope.verify(input.bytes());
        const auto payload = input.bytes().last(envelope.payload_size);
        return std::tuple(envelope.info.codec, envelope.info.shape,
                          nb::bytes(payload.data(), payload.size()));
      },
      "data"_a.none());
  module.def("block_layout", [](const Codec& codec) {
    const std::size_t length = codec.format()->block_length();
    return std::tuple(length, codec.format()->encoded_size(length));
  });
  module.def("factors_of", [](const Codec& codec, std::size_t count, nb::handle payload) {
    const auto factors =
        low_rank::Factors::read(codec, count, TensorRef::from(payload).bytes().data());
    return nb::make_tuple(to_array(factors.p()), to_array(factors.q()));
  });
}

void bind_state(nb::module_& module) {
  nb::class_<Streams::Mark>(module, "Mark").def("save", [](const Streams::Mark& self) {
    return to_python(self.state_dict());
  });
  nb::class_<Streams>(module, "Streams")
      .def(nb::init<std::uint64_t, int, int>())
      .def_prop_ro("seed", &Streams::seed)
      .def("skip", &Streams::skip)
      .def("mark", &Streams::mark)
      .def("rewind", &Streams::rewind)
      .def("rewind_keys", &Streams::rewind_keys)
      .def("residual",
           [](const Streams& self, const std::string& key) {
             const std::vector<float> values = self.residual(key);
             return nb::bytearray(values.data(), values.size() * sizeof(float));
           })
      .def(
          "set_residual",
          [](Streams& self, const std::string& key, nb::handle values) {
            self.set_residual(TensorRef::from(values).view, key);
          },
          "key"_a, "values"_a.none())
      .def("load", [](Streams& self, std::uint64_t seed, const Objects& records, bool residuals) {
        self.load_state_dict(from_python(seed, records), residuals);
      });
}

}  // namespace

void bind_codec(nb::module_& module) {
  bind_formats(module);
  bind_tensors(module);
  bind_payloads(module);
  bind_state(module);
}

}  // namespace thinwire::python
