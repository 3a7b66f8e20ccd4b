// Binds the timeline tracer, as the submodule `trace`.

#include "thinwire/core/trace.h"

#include "bindings.h"

namespace thinwire::python {

void bind_trace(nb::module_& module) {
  nb::module_ trace = module.def_submodule("trace");
  trace.def(
      "start", [](const nb::bytes& prefix, int rank) { trace::start(string_from(prefix), rank); },
      ReleaseGil());
  trace.def("flush", trace::flush, ReleaseGil());
  trace.def("stop", trace::stop, ReleaseGil());
  trace.def("enabled", trace::enabled);
  nb::class_<trace::Span>(trace, "Span")
      .def(nb::init<std::string, const std::string&>())
      .def("close", &trace::Span::close);
}

}  // namespace thinwire::python
