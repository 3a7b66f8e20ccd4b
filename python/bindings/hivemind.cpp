// Binds hivemind's tensor serialisation format, as the submodule `hivemind`.

#include "thinwire/codec/hivemind.h"

#include "encoding.h"

namespace thinwire::python {

void bind_hivemind(nb::module_& module) {
  using hivemind::Options;
  nb::module_ submodule = module.def_submodule("hivemind");
  nb::class_<Options>(submodule, "Options")
      .def(nb::init<bool, bool, bool>(), "requires_grad"_a, "raw_bfloat16"_a, "complex"_a)
      .def_ro("requires_grad", &Options::requires_grad)
      .def_ro("complex", &Options::complex);
  submodule.def(
      "encoded_size",
      [](nb::handle x, const Codec& codec, Options options) {
        const TensorRef input = TensorRef::from(x);
        return hivemind::encoded_size(input.view.dtype(), input.view.shape(), codec, options);
      },
      "x"_a.none(), "codec"_a, "options"_a);
  submodule.def(
      "dumps",
      [](nb::handle x, const Codec& codec, nb::handle out, Options options) {
        const TensorRef input = TensorRef::from(x);
        const TensorView& view = input.view;
        return encode_into(
            out, hivemind::encoded_size(view.dtype(), view.shape(), codec, options),
            [&](auto space) { return hivemind::dumps(view, codec, space, options); });
      },
      "x"_a.none(), "codec"_a, "out"_a.none(), "options"_a);
  submodule.def(
      "inspect",
      [](nb::handle data) {
        const hivemind::Info info = hivemind::inspect(TensorRef::from(data).bytes());
        return std::tuple(dtype_name(info.dtype), info.shape, info.options);
      },
      "data"_a.none());
  submodule.def("loads", decode_with<hivemind::loads>, "data"_a.none(), "out"_a);
  bind_chunks<hivemind::ChunkJoiner>(submodule, hivemind::split_chunks);
}

}  // namespace thinwire::python
