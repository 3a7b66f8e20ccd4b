// Binds the swarm: averaging rounds, state snapshots, progress reports and the directory.

#include <nanobind/stl/unique_ptr.h>

#include <utility>

#include "group.h"
#include "state.h"
#include "swarm_results.h"
#include "work_queue.h"

namespace thinwire::python {
namespace {

Version version_from(const PyVersion& version) {
  return std::apply([](auto... fields) { return Version{fields...}; }, version);
}

std::optional<Version> version_from(const std::optional<PyVersion>& version) {
  return version ? std::optional(version_from(*version)) : std::nullopt;
}

// A `Pending<Result>` with its type erased. `result` converts the value to Python once it is ready.
struct PyPending {
  template <class Result>
  explicit PyPending(const Pending<Result>& pending)
      : future(pending.future),
        cancel(pending.cancel),
        result([value = pending.result] { return to_object(*value); }) {}

  Future future;
  std::function<void()> cancel;
  std::function<nb::object()> result;
};

// Another peer's request for a snapshot of the state under `key`, which Python must serve.
struct StateRequest {
  std::string key;
  std::string query;
  DeliverSnapshot deliver;
};

using StateRequests = WorkQueue<StateRequest>;

// Python's handle to the queue of state requests. The event loop shares only the queue.
struct Mailbox {
  std::shared_ptr<StateRequests> requests = std::make_shared<StateRequests>();
};

// `Swarm` is the last base, so that it stops before the tensors are released.
struct PySwarm : KeepAlive, Swarm {
  explicit PySwarm(Swarm swarm) : Swarm(std::move(swarm)) {}
};

void bind_options(nb::module_& module) {
  nb::enum_<PeerKind>(module, "PeerKind")
      .value("full", PeerKind::kFull)
      .value("client", PeerKind::kClient)
      .value("auxiliary", PeerKind::kAuxiliary)
      .value("observer", PeerKind::kObserver);
  nb::class_<RoundOptions>(module, "RoundOptions")
      .def(
          "__init__",
          [](RoundOptions* self, std::string key, double weight, bool differences, double alpha,
             std::optional<std::size_t> group_size, std::size_t min_group_size, std::size_t quorum,
             double matchmaking_time, double timeout, std::size_t part_bytes, const nb::bytes& note,
             const std::optional<PyVersion>& version, bool keep_replies) {
            const RoundOptions options{std::move(key),
                                       weight,
                                       differences ? ReplyMode::kDifference : ReplyMode::kMean,
                                       std::nullopt,
                                       alpha,
                                       group_size,
                                       min_group_size,
                                       quorum,
                                       from_seconds(matchmaking_time),
                                       from_seconds(timeout),
                                       part_bytes,
                                       string_from(note),
                                       version_from(version),
                                       keep_replies};
            options.check();
            new (self) RoundOptions(options);
          },
          "key"_a, "weight"_a, "differences"_a, "alpha"_a, "group_size"_a.none(),
          "min_group_size"_a, "quorum"_a, "matchmaking_time"_a, "timeout"_a, "part_bytes"_a,
          "note"_a, "version"_a.none(), "keep_replies"_a);
}

void bind_snapshots(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def("__init__",
           [](Snapshot* self, const nb::bytes& metadata, const Parts& inputs,
              const PyVersion& version) {
             with_views(inputs, [&, metadata_text = string_from(metadata)](const auto& parts) {
               new (self) Snapshot(metadata_text, parts, version_from(version));
             });
           })
      .def_prop_ro("metadata", [](const Snapshot& self) { return bytes(self.metadata()); })
      .def_prop_ro("version", [](const Snapshot& self) { return to_object(self.version()); })
      .def("__len__", [](const Snapshot& self) { return self.tensors().size(); })
      .def("tensor",
           [](const Snapshot& self, std::size_t i) { return bytes(self.tensors().at(i)); });
  nb::class_<StateRequest>(module, "StateRequest")
      .def_ro("key", &StateRequest::key)
      .def_ro("query", &StateRequest::query)
      .def("deliver",
           [](StateRequest& self, const Snapshot& snapshot) { self.deliver(snapshot, ""); })
      .def("refuse", [](StateRequest& self, const std::string& why) { self.deliver({}, why); });
  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def(
          "take", [](Mailbox& self) { return self.requests->take(); }, ReleaseGil())
      .def("close", [](Mailbox& self) { self.requests->close(); });
}

std::unique_ptr<PySwarm> open_swarm(
    const std::string& run_name, std::optional<std::string> secret, std::vector<std::string> peers,
    std::optional<std::string> listen, std::optional<std::string> announce,
    std::optional<PeerKind> kind, std::optional<double> bytes_per_second,
    std::optional<int> connections, std::string label, double timeout, double heartbeat_timeout) {
  const SwarmOptions options{std::move(secret),
                             std::move(peers),
                             std::move(listen),
                             std::move(announce),
                             kind,
                             bytes_per_second,
                             connections,
                             std::move(label),
                             from_seconds(timeout),
                             from_seconds(heartbeat_timeout)};
  const nb::gil_scoped_release unlocked;
  return std::make_unique<PySwarm>(Swarm(Swarm::open(run_name, options), options));
}

PyPending average(PySwarm& self, const Parts& inputs, RoundOptions options,
                  const std::optional<std::vector<Codec>>& reply_codecs) {
  if (reply_codecs)
    options.reply_codec = per_position({reply_codecs->begin(), reply_codecs->end()});
  std::optional<PyPending> pending;
  self.submit(inputs, [&](const auto& parts) {
    const nb::gil_scoped_release unlocked;
    return pending.emplace(self.average_async(parts, options)).future;
  });
  return *pending;
}

}  // namespace

void bind_swarm(nb::module_& module) {
  bind_options(module);
  bind_snapshots(module);
  nb::class_<PyPending>(module, "Pending")
      .def("done", [](const PyPending& self) { return self.future.done(); })
      .def(
          "cancel",
          [](const PyPending& self) {
            self.cancel();
            while (!self.future.wait_for(std::chrono::hours(1))) continue;
          },
          ReleaseGil());
  module.def("open_swarm", open_swarm, "run_name"_a, "secret"_a.none(), "peers"_a,
             "listen"_a.none(), "announce"_a.none(), "kind"_a.none(), "bytes_per_second"_a.none(),
             "connections"_a.none(), "label"_a, "timeout"_a, "heartbeat_timeout"_a);
  nb::class_<PySwarm>(module, "Swarm")
      .def_prop_ro("id", &Swarm::id)
      .def_prop_ro("address", &Swarm::address)
      .def("joined", [](PySwarm& self) { return PyPending(self.joined()); })
      .def("wait",
           [](PySwarm& self, const PyPending& pending) {
             self.KeepAlive::wait(pending.future);
             return pending.result();
           })
      .def("average", average, "parts"_a, "options"_a, "reply_codecs"_a.none())
      .def("save",
           [](PySwarm& self, const std::string& key) { return to_python(self.state_dict(key)); })
      .def("load",
           [](PySwarm& self, const std::string& key, std::uint64_t seed, const Objects& records) {
             self.load_state_dict(from_python(seed, records), key);
           })
      .def("offer_state",
           [](PySwarm& self, const std::string& key, const Mailbox& mailbox) {
             self.offer_state(key, [key, requests = mailbox.requests](const std::string& query,
                                                                      DeliverSnapshot deliver) {
               requests->add({key, query, std::move(deliver)});
             });
           })
      .def(
          "download_state",
          [](PySwarm& self, const std::string& key, const std::optional<PyVersion>& newer_than,
             double timeout, std::uint64_t max_bytes, const std::string& query,
             const std::optional<std::string>& donor) {
            return PyPending(self.download_state({.key = key,
                                                  .newer_than = version_from(newer_than),
                                                  .timeout = from_seconds(timeout),
                                                  .max_bytes = max_bytes,
                                                  .query = query,
                                                  .donor = donor}));
          },
          "key"_a, "newer_than"_a.none(), "timeout"_a, "max_bytes"_a, "query"_a, "donor"_a.none())
      .def("report_progress",
           [](PySwarm& self, const std::string& key, const PyVersion& version, double samples,
              double rate, bool waiting, bool downloading, bool finishing) {
             self.report_progress(
                 key, {version_from(version), samples, rate, waiting, downloading, finishing});
           })
      .def("withdraw", &Swarm::withdraw)
      .def("peers", [](PySwarm& self, bool fresh) { return PyPending(self.peers(fresh)); })
      .def("stats", [](PySwarm& self) { return PyPending(self.stats()); })
      .def("put",
           [](PySwarm& self, const std::string& key, const std::string& subkey,
              const nb::bytes& value, double lifetime) {
             return PyPending(self.put(key, string_from(value), from_seconds(lifetime), subkey));
           })
      .def("get", [](PySwarm& self, const std::string& key) { return PyPending(self.get(key)); })
      .def("close", &Swarm::close, ReleaseGil());
}

}  // namespace thinwire::python
