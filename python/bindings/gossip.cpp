// Binds neighbour averaging and one-sided windows.

#include "thinwire/gossip/gossip.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>

#include "group.h"
#include "state.h"

namespace thinwire::python {
namespace {

using Ranks = std::optional<std::vector<int>>;
/// For each edge, the codec of each part.
using EdgeCodecs = std::map<std::pair<int, int>, std::vector<Codec>>;

// The Python package keeps the group alive for as long as a `PyGossip` or a `PyWindow` uses it.
struct PyGossip {
  PyGroup& group;
  Gossip gossip;
};

struct PyWindow {
  PyGroup& group;
  TensorRef x;
  Window window;  // Declared last, so that it is destroyed before the tensor.
};

template <Future (Gossip::*kAverage)(std::vector<Part>, const AverageOptions&)>
void bind_average(nb::class_<PyGossip>& type, const char* name) {
  type.def(
      name,
      [](PyGossip& self, const Parts& inputs, std::optional<topology::Round> round, bool check,
         const EdgeCodecs& edges, std::optional<double> rate) {
        AverageOptions options{std::move(round), check, {}, rate};
        for (const auto& [edge, codecs] : edges)
          options.edge_codecs[edge] = per_position({codecs.begin(), codecs.end()});
        return self.group.submit(
            inputs, [&](auto parts) { return (self.gossip.*kAverage)(std::move(parts), options); });
      },
      "parts"_a, "round"_a.none(), "check"_a, "edge_codecs"_a, "rate"_a.none());
}

void bind_neighbours(nb::module_& module) {
  nb::class_<PyGossip> type(module, "Gossip");
  bind_average<&Gossip::average_async>(type, "average");
  bind_average<&Gossip::hierarchical_average_async>(type, "hierarchical_average");
  type.def("__init__", [](PyGossip* self, PyGroup& group, const Topology& topology, bool weighted) {
    new (self) PyGossip{group, {group, topology, weighted}};
  });
  type.def("ready", [](PyGossip& self) { return self.gossip.ready(); });
  type.def("set_topology", [](PyGossip& self, const Topology& topology, bool weighted) {
    return self.gossip.set_topology_async(topology, weighted);
  });
  type.def("set_host_topology", [](PyGossip& self, const Topology& topology, bool weighted) {
    return self.gossip.set_host_topology_async(topology, weighted);
  });
  type.def("topology", [](PyGossip& self) { return self.gossip.topology(); });
  type.def("host_topology", [](PyGossip& self) { return self.gossip.host_topology(); });
  type.def("streams", [](PyGossip& self) { return self.gossip.streams(); });
  type.def(
      "pair_average",
      [](PyGossip& self, const Parts& inputs, int partner, double self_weight,
         double partner_weight, std::optional<double> rate) {
        return self.group.submit(inputs, [&](auto parts) {
          return self.gossip.pair_average_async(std::move(parts), partner, self_weight,
                                                partner_weight, rate);
        });
      },
      "parts"_a, "partner"_a, "self_weight"_a, "partner_weight"_a, "rate"_a.none());
  type.def(
      "all_gather",
      [](PyGossip& self, const PyPart& inputs, Ranks src, Ranks dst, bool check, Sizes sizes) {
        const GatherOptions options{std::move(src), std::move(dst), check, std::move(sizes)};
        return self.group.submit(
            inputs, [&](auto part) { return self.gossip.all_gather_async(part, options); });
      },
      "part"_a, "src"_a.none(), "dst"_a.none(), "check"_a, "sizes"_a);
  type.def("infer", [](PyGossip& self, const std::vector<int>& neighbours, bool sources) {
    return infer_topology(self.group, neighbours, sources ? Side::kSources : Side::kDestinations,
                          [&](const Future& future) { self.group.wait(future); });
  });
  type.def(
      "window",
      [](PyGossip& self, const std::string& name, nb::handle x, bool zero_init, bool push_sum) {
        const TensorRef tensor = TensorRef::from(x);
        return std::make_unique<PyWindow>(PyWindow{
            self.group, tensor, self.gossip.window(name, tensor.view, {zero_init, push_sum})});
      },
      "name"_a, "x"_a.none(), "zero_init"_a, "push_sum"_a);
}

template <Future (Window::*kSend)(TensorView, const TransferOptions&)>
Future send(PyWindow& self, nb::handle t, const TransferOptions& options) {
  return self.group.submit(t, [&](auto view) { return (self.window.*kSend)(view, options); });
}

LockOptions lock_options(Ranks ranks, bool for_self, std::optional<double> seconds = {}) {
  LockOptions options{std::move(ranks), for_self};
  if (!seconds) return options;
  if (!(*seconds >= 0)) throw nb::value_error("a timeout is a number of seconds, from 0 up");
  options.timeout = *seconds == 0 ? Duration() : from_seconds(*seconds);
  return options;
}

void bind_window(nb::module_& module) {
  nb::class_<TransferOptions>(module, "TransferOptions")
      .def(
          "__init__",
          [](TransferOptions* self, std::optional<Weights> peers, double self_weight,
             const Codec& codec, const std::map<int, Codec>& codecs, std::optional<double> rate,
             bool require_mutex) {
            new (self) TransferOptions{
                std::move(peers), self_weight, codec, {codecs.begin(), codecs.end()}, rate,
                require_mutex};
          },
          "peers"_a.none(), "self_weight"_a, "codec"_a, "codecs"_a, "rate"_a.none(),
          "require_mutex"_a);
  nb::class_<PyWindow> type(module, "Window");
  type.def("ready", [](PyWindow& self) { return self.window.ready(); });
  type.def("put", send<&Window::put_async>, "t"_a.none(), "options"_a);
  type.def("accumulate", send<&Window::accumulate_async>, "t"_a.none(), "options"_a);
  type.def("get", [](PyWindow& self, const TransferOptions& options) {
    return self.window.get_async(options);
  });
  type.def(
      "update",
      [](PyWindow& self, const nb::object& out, const std::optional<topology::Round>& round,
         bool reset, bool require_mutex) {
        return self.group.submit(out, [&](auto view) {
          return self.window.update_async({round, reset, view, require_mutex});
        });
      },
      "out"_a, "round"_a.none(), "reset"_a, "require_mutex"_a);
  type.def("collect", [](PyWindow& self, const nb::object& x, bool require_mutex) {
    return self.group.submit(
        x, [&](auto view) { return self.window.collect_async(require_mutex, view); });
  });
  type.def(
      "lock",
      [](PyWindow& self, Ranks ranks, bool for_self, std::optional<double> timeout) {
        return self.window.lock_async(lock_options(std::move(ranks), for_self, timeout));
      },
      "ranks"_a.none(), "for_self"_a, "timeout"_a.none());
  type.def(
      "unlock",
      [](PyWindow& self, Ranks ranks, bool for_self) {
        return self.window.unlock_async(lock_options(std::move(ranks), for_self));
      },
      "ranks"_a.none(), "for_self"_a);
  type.def("free", [](PyWindow& self) { return self.window.free_async(); });
  type.def(
      "p", [](PyWindow& self) { return self.window.p(); }, ReleaseGil());
  type.def(
      "versions", [](PyWindow& self) { return self.window.versions(); }, ReleaseGil());
  type.def("save", [](PyWindow& self) { return to_python(self.window.state_dict()); });
  type.def("load", [](PyWindow& self, std::uint64_t seed, const Objects& records) {
    self.window.load_state_dict(from_python(seed, records));
  });
}

}  // namespace

void bind_gossip(nb::module_& module) {
  bind_window(module);
  bind_neighbours(module);
}

}  // namespace thinwire::python
