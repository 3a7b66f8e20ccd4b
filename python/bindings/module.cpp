// The entry point of `thinwire._core`, and the translation of C++ exceptions to Python's.

#include "bindings.h"
#include "core/parallel.h"
#include "custom_codec.h"
#include "thinwire/core/error.h"
#include "thinwire/core/threads.h"
#include "thinwire/core/version.h"

namespace thinwire::python {
namespace {

// Sets the Python error to the class `type_name` of `thinwire._errors`.
template <class... Arguments>
void raise(const char* type_name, const std::exception& error, Arguments... arguments) {
  const nb::object type = nb::module_::import_("thinwire._errors").attr(type_name);
  PyErr_SetObject(type.ptr(), type(text(error.what()), arguments...).ptr());
}

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PyCodecError& error) {
    error.restore();
  } catch (const PeerLostError& error) {
    raise("PeerLostError", error, error.rank());
  } catch (const TimeoutError& error) {
    raise("TimeoutError", error);
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
  } catch (const DecodeError& error) {
    raise("DecodeError", error);
  } catch (const Error& error) {
    raise("Error", error);
  } catch (const std::invalid_argument& error) {
    PyErr_SetObject(PyExc_ValueError, text(error.what()).ptr());
  }
}

}  // namespace
}  // namespace thinwire::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace thinwire::python;
  // PyTorch holds a DDP hook, and through the hook a group, until after the interpreter has shut
  // down. nanobind would report that as a leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_exception);
  module.def("num_threads", thinwire::num_threads,
             "Report how many threads encode or decode a large tensor.\n\n"
             "Returns:\n"
             "    The number of threads, including the caller's. The default is the cores that\n"
             "    this process may use, divided by ``LOCAL_WORLD_SIZE``, and at most 8.");
  module.def("set_num_threads", thinwire::set_num_threads, nb::arg("threads"),
             "Set how many threads encode or decode a large tensor. No result depends on it.\n\n"
             "Args:\n"
             "    threads: The number of threads, including the caller's.\n\n"
             "Raises:\n"
             "    ValueError: Unless ``threads`` is from 1 to 1024.");
  module.def("set_training_cores", thinwire::set_training_cores);
  module.def("version", thinwire::version);
  bind_codec(module);
  bind_custom_codec(module);
  bind_gpu(module);
  bind_hivemind(module);
  bind_group(module);
  bind_cost_model(module);
  bind_updates(module);
  bind_joining(module);
  bind_carrier(module);
  bind_topology(module);
  bind_gossip(module);
  bind_store(module);
  bind_swarm(module);
  bind_trace(module);
#ifdef THINWIRE_EMULATOR
  bind_emulator(module);
#endif
}
