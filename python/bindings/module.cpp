#include "bindings.h"
#include "thinwire/codec/gpu.h"
#include "thinwire/core/error.h"
#include "thinwire/core/threads.h"
#include "thinwire/core/version.h"

namespace thinwire::python {
namespace {

// A message may quote bytes from outside, which need not be UTF-8.
nb::object message_of(const std::exception& error) {
  return nb::bytes(error.what()).attr("decode")("utf-8", "replace");
}

template <class... Arguments>
void raise(const char* type_name, const std::exception& error, Arguments... arguments) {
  const nb::object type = nb::module_::import_("thinwire._errors").attr(type_name);
  PyErr_SetObject(type.ptr(), type(message_of(error), arguments...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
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
    PyErr_SetObject(PyExc_ValueError, message_of(error).ptr());
  }
}

}  // namespace
}  // namespace thinwire::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  // PyTorch holds a DDP hook, and through it a group, until after the interpreter has gone.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(thinwire::python::translate);
  module.def("num_threads", thinwire::num_threads,
             "How many threads share the coding of a large tensor.");
  module.def("set_num_threads", thinwire::set_num_threads, nb::arg("threads"),
             "Set how many threads share the coding of a large tensor. No result depends on it.");
  module.def("version", thinwire::version);
  module.def("has_cuda", thinwire::has_cuda, "Whether this build has the CUDA kernels.");
  thinwire::python::bind_codec(module);
  thinwire::python::bind_hivemind(module);
  thinwire::python::bind_group(module);
  thinwire::python::bind_cost_model(module);
  thinwire::python::bind_joining(module);
  thinwire::python::bind_errands(module);
  thinwire::python::bind_topology(module);
  thinwire::python::bind_gossip(module);
  thinwire::python::bind_store(module);
  thinwire::python::bind_swarm(module);
  thinwire::python::bind_trace(module);
#ifdef THINWIRE_EMULATOR
  thinwire::python::bind_emulator(module);
#endif
}
