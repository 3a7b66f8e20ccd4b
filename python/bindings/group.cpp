#include "thinwire/collective/group.h"

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <deque>

#include "bindings.h"
#include "thinwire/transport/tcp.h"

namespace thinwire::python {
namespace {

using namespace nb::literals;
using namespace std::chrono_literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// The input, its codec, its key, and the output or None.
using PyPart = std::tuple<nb::object, Codec, std::string, std::optional<nb::object>>;

void answer_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Duration from_seconds(double seconds) {
  if (!(seconds > 0)) throw nb::value_error("a timeout must be a positive number of seconds");
  const std::chrono::duration<double> longest = GroupOptions::kLongestTimeout;
  return std::chrono::round<Duration>(std::min(std::chrono::duration<double>(seconds), longest));
}

// A group that keeps each tensor alive until its operation has ended, whatever becomes of the
// caller's references. The group's own thread never needs the GIL, so Python cannot stall it.
class PyGroup {
 public:
  explicit PyGroup(Group group) : group_(std::move(group)) {}

  Group& group() { return group_; }

  template <class Start>
  Future submit(const std::vector<PyPart>& given, Start start) {
    std::vector<Borrowed> tensors;
    std::vector<Part> parts;
    for (const auto& [x, codec, key, out] : given) {
      parts.push_back({tensors.emplace_back(Borrowed::from(x)).view, codec, key});
      if (out) parts.back().out = tensors.emplace_back(Borrowed::from(*out)).view;
    }
    release_ended();
    return running_.emplace_back(start(std::move(parts)), std::move(tensors)).first;
  }

  void wait(const Future& future) {
    wait_interruptibly(future);
    release_ended();
    future.wait();
  }

  void close(bool drain) {
    wait_interruptibly(group_.close_async(drain));
    {
      const nb::gil_scoped_release unlocked;
      group_.close();
    }
    release_ended();
  }

 private:
  void wait_interruptibly(const Future& future) const {
    const auto nap = [&] {
      const nb::gil_scoped_release unlocked;
      return group_.wait_for(future, 50ms);
    };
    while (!future.done() && !nap()) answer_signals();
  }

  void release_ended() {
    while (!running_.empty() && running_.front().first.done()) {
      // Out of the queue first: freeing a tensor can run Python code, and so another thread.
      const auto ended = std::move(running_.front());
      running_.pop_front();
    }
  }

  std::deque<std::pair<Future, std::vector<Borrowed>>> running_;
  Group group_;  // Last, so that it stops before the tensors go.
};

std::unique_ptr<PyGroup> join(Rendezvous rendezvous, const GroupOptions& options,
                              const nb::callable& on_listening) {
  rendezvous.poll = [] {
    const nb::gil_scoped_acquire locked;
    answer_signals();
  };
  rendezvous.on_listening = [&on_listening](std::uint16_t port) {
    const nb::gil_scoped_acquire locked;
    on_listening(port);
  };
  const nb::gil_scoped_release unlocked;
  return std::make_unique<PyGroup>(Group(connect_tcp(rendezvous, options.timeout), options));
}

void bind_joining(nb::module_& module) {
  nb::class_<GroupOptions>(module, "GroupOptions")
      .def("__init__",
           [](GroupOptions* self, double timeout, double heartbeat_timeout, std::uint64_t seed) {
             const GroupOptions options{from_seconds(timeout), from_seconds(heartbeat_timeout),
                                        seed};
             options.check();
             new (self) GroupOptions(options);
           })
      .def_prop_ro("timeout", [](const GroupOptions& self) {
        return std::chrono::duration<double>(self.timeout).count();
      });
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<>())
      .def_static("from_environment", Rendezvous::from_environment)
      .def_rw("rank", &Rendezvous::rank)
      .def_rw("size", &Rendezvous::size)
      .def_rw("host", &Rendezvous::host)
      .def_rw("port", &Rendezvous::port)
      .def_rw("token", &Rendezvous::token)
      .def_rw("address", &Rendezvous::address);
  module.def("join", join);
  module.def("local_groups", [](int size, const GroupOptions& options) {
    std::vector<std::unique_ptr<PyGroup>> groups;
    for (Group& group : local_groups(size, options)) {
      groups.push_back(std::make_unique<PyGroup>(std::move(group)));
    }
    return groups;
  });
}

}  // namespace

void bind_group(nb::module_& module) {
  bind_joining(module);
  nb::class_<Future>(module, "Future").def("done", &Future::done);
  nb::class_<PyGroup>(module, "Group")
      .def_prop_ro("rank", [](PyGroup& self) { return self.group().rank(); })
      .def_prop_ro("size", [](PyGroup& self) { return self.group().size(); })
      .def_prop_ro(
          "streams", [](PyGroup& self) { return self.group().streams(); }, nb::rv_policy::move)
      .def(
          "all_reduce",
          [](PyGroup& self, const std::vector<PyPart>& given, bool mean,
             const std::optional<Codec>& reply_codec, float loss_scale,
             std::optional<Streams> streams) {
            const ReduceOptions options{mean ? ReduceOp::kMean : ReduceOp::kSum, reply_codec,
                                        loss_scale, std::move(streams)};
            return self.submit(given, [&](std::vector<Part> parts) {
              return self.group().all_reduce_async(std::move(parts), options);
            });
          },
          "parts"_a, "mean"_a, "reply_codec"_a = nb::none(), "loss_scale"_a = 1.0F,
          "streams"_a = nb::none())
      .def("broadcast",
           [](PyGroup& self, const PyPart& given, int src) {
             return self.submit({given}, [&](const std::vector<Part>& parts) {
               return self.group().broadcast_async(parts[0], src);
             });
           })
      .def("all_gather",
           [](PyGroup& self, const PyPart& given) {
             return self.submit({given}, [&](const std::vector<Part>& parts) {
               return self.group().all_gather_async(parts[0]);
             });
           })
      .def("barrier", [](PyGroup& self) { return self.group().barrier_async(); })
      .def("wait", &PyGroup::wait)
      .def("close", &PyGroup::close, "drain"_a)
      .def(
          "abort", [](PyGroup& self, const std::string& why) { self.group().abort(why); },
          Unlocked())
      .def(
          "stats",
          [](PyGroup& self) {
            const GroupStats stats = self.group().stats();
            return std::tuple(stats.operations, stats.bytes_sent, stats.bytes_received);
          },
          Unlocked());
}

}  // namespace thinwire::python
