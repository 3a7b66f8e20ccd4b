// Binds gossip topologies, and as the submodule `topology` the functions that build them.

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "thinwire/gossip/schedules.h"

namespace thinwire::python {

void bind_topology(nb::module_& module) {
  using Matrix = nb::ndarray<const double, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  nb::class_<Topology>(module, "Topology")
      .def("__init__",
           [](Topology* self, const Matrix& matrix) {
             new (self) Topology(static_cast<int>(matrix.shape(0)),
                                 {matrix.data(), matrix.data() + matrix.size()});
           })
      .def("matrix",
           [](const Topology& self) {
             const std::size_t size = self.size();
             return nb::ndarray<nb::numpy, double>(const_cast<double*>(self.weights().data()),
                                                   {size, size})
                 .cast(nb::rv_policy::copy);
           })
      .def("receive_weights", &Topology::receive_weights)
      .def("send_weights", &Topology::send_weights)
      .def("unweighted", &Topology::unweighted)
      .def("is_regular", &Topology::is_regular)
      .def("spectral_gap", &Topology::spectral_gap, ReleaseGil());
  nb::class_<topology::Round>(module, "Round")
      .def(nb::init<double, Weights, std::optional<Weights>>(), "self_weight"_a, "src"_a,
           "dst"_a.none())
      .def_ro("self_weight", &topology::Round::self_weight)
      .def_ro("src", &topology::Round::src)
      .def_ro("dst", &topology::Round::dst);

  nb::module_ submodule = module.def_submodule("topology");
  nb::enum_<topology::RingStyle>(submodule, "RingStyle")
      .value("both", topology::RingStyle::kBoth)
      .value("left", topology::RingStyle::kLeft)
      .value("right", topology::RingStyle::kRight);
  submodule.def("exponential", topology::exponential);
  submodule.def("symmetric_exponential", topology::symmetric_exponential);
  submodule.def("ring", topology::ring);
  submodule.def("mesh", topology::mesh, "size"_a, "shape"_a.none());
  submodule.def("star", topology::star);
  submodule.def("fully_connected", topology::fully_connected);
  submodule.def("base", topology::base);
  submodule.def("round_of", topology::round_of);
  submodule.def("one_peer", topology::one_peer);
  submodule.def("one_peer_exponential", topology::one_peer_exponential);
  submodule.def("host_exponential", topology::host_exponential);
  submodule.def("inner_outer_ring", topology::inner_outer_ring);
  submodule.def("inner_outer_exponential", topology::inner_outer_exponential);
}

}  // namespace thinwire::python
