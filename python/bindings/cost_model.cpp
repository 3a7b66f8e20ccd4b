// Binds the cost model by which the codec "auto" chooses a codec for each tensor.

#include "thinwire/collective/cost_model.h"

#include <nanobind/stl/map.h>

#include "bindings.h"

namespace thinwire::python {

void bind_cost_model(nb::module_& module) {
  using Loads = std::vector<Load>;
  using Fractions = std::map<std::string, double>;
  nb::class_<Load>(module, "Load")
      .def(
          "__init__",
          [](Load* self, std::size_t count, const std::string& dtype, const Codec& codec,
             double lead, double sensitivity, const Fractions& sampled) {
            new (self) Load{count, dtype_named(dtype), codec, lead, sensitivity, sampled};
          },
          "count"_a, "dtype"_a, "codec"_a, "lead"_a = 0.0, "sensitivity"_a = 1.0,
          "sampled"_a = Fractions())
      .def_ro("codec", &Load::codec, nb::rv_policy::copy);
  nb::class_<CostModel>(module, "CostModel")
      .def(
          "__init__",
          [](CostModel* self, int ranks, int hosts, bool scatters) {
            new (self) CostModel{ranks, hosts, scatters};
          },
          "ranks"_a, "hosts"_a, "scatters"_a = false)
      .def_rw("bytes_per_second", &CostModel::bytes_per_second)
      .def_rw("latency", &CostModel::latency)
      .def_rw("work_per_byte", &CostModel::work_per_byte)
      .def_rw("coding", &CostModel::coding)
      .def_static("candidates", [] { return CostModel::candidates(); })
      .def("bytes_sent", &CostModel::bytes_sent)
      .def("error", &CostModel::error)
      .def("seconds",
           [](const CostModel& self, const Loads& loads) { return self.forecast(loads).total(); })
      .def("choose", &CostModel::choose, ReleaseGil());
}

}  // namespace thinwire::python
