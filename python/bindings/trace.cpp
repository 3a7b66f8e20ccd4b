#include "thinwire/core/trace.h"

#include "bindings.h"

namespace thinwire::python {

void bind_trace(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::module_ trace = module.def_submodule("trace");
  trace.def(
      "start", [](const nb::bytes& prefix, int rank) { trace::start(path_of(prefix), rank); },
      Unlocked());
  trace.def("flush", trace::flush, Unlocked());
  trace.def("stop", trace::stop, Unlocked());
  trace.def("enabled", trace::enabled);
  nb::class_<trace::Span>(trace, "Span")
      .def(nb::init<std::string, const std::string&>())
      .def("close", &trace::Span::close);
}

}  // namespace thinwire::python
