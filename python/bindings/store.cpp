#include "thinwire/store/store.h"

#include <nanobind/stl/variant.h>

#include "group.h"
#include "state.h"
#include "store/overflow.h"

namespace thinwire::python {
namespace {

using namespace nb::literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using PyKey = std::variant<std::int64_t, std::string>;
using Step = std::optional<std::int64_t>;
using Settings = std::map<std::string, double>;
using RowNumbers = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// The package keeps the group alive for as long as this.
struct PyStore {
  ParameterStore::Waiter waiter() const {
    return [this](const Future& future) {
      const nb::gil_scoped_acquire locked;
      group.wait(future);
    };
  }

  PyGroup& group;
  ParameterStore store;
};

StoreKey key_of(const PyKey& key) {
  return std::visit([](const auto& value) { return StoreKey(value); }, key);
}

std::vector<StoreKey> keys_of(const std::vector<PyKey>& keys) {
  std::vector<StoreKey> all;
  all.reserve(keys.size());
  for (const PyKey& key : keys) all.push_back(key_of(key));
  return all;
}

// Calls `use` on the tensors' views, without the GIL.
template <class Use>
auto with_views(const std::vector<nb::object>& tensors, Use use) {
  std::vector<Borrowed> borrowed;
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const nb::object& tensor : tensors)
    views.push_back(borrowed.emplace_back(Borrowed::from(tensor)).view);
  const nb::gil_scoped_release unlocked;
  return use(views);
}

// The same, and they are kept until the future has ended.
template <class Start>
Future filling(PyStore& self, const std::vector<nb::object>& outs, Start start) {
  std::vector<PyPart> parts;
  parts.reserve(outs.size());
  for (const nb::object& out : outs) parts.emplace_back(out, Codec(), "", std::nullopt);
  return self.group.submit(parts, [&](const std::vector<Part>& borrowed) {
    std::vector<TensorView> views;
    views.reserve(borrowed.size());
    for (const Part& part : borrowed) views.push_back(part.x);
    const nb::gil_scoped_release unlocked;
    return start(views);
  });
}

void bind_data(nb::class_<PyStore>& type) {
  type.def("init", [](PyStore& self, const PyKey& key, const nb::object& x) {
    return with_views({x},
                      [&](auto& views) { return self.store.init_async(key_of(key), views[0]); });
  });
  type.def(
      "init_normal",
      [](PyStore& self, const PyKey& key, const std::string& dtype, const Shape& shape,
         double deviation) {
        return self.store.init_normal_async(key_of(key), dtype_named(dtype), shape, deviation);
      },
      Unlocked());
  type.def(
      "push",
      [](PyStore& self, const PyKey& key, const std::vector<nb::object>& gradients,
         const Codec& codec, int priority, Step step) {
        return with_views(gradients, [&](auto& views) {
          return self.store.push(key_of(key), views,
                                 {.codec = codec, .priority = priority, .step = step},
                                 self.waiter());
        });
      },
      "key"_a, "gradients"_a, "codec"_a, "priority"_a, "step"_a.none());
  type.def(
      "push_rows",
      [](PyStore& self, const PyKey& key, const RowNumbers& rows, const nb::object& values,
         bool needs_optimizer, const Codec& codec, int priority, Step step) {
        return with_views({values}, [&](auto& views) {
          return self.store.push_rows(key_of(key), {rows.data(), rows.size()}, views[0],
                                      {codec, priority, needs_optimizer, step}, self.waiter());
        });
      },
      "key"_a, "rows"_a, "values"_a, "needs_optimizer"_a, "codec"_a, "priority"_a, "step"_a.none());
  type.def(
      "is_repeat",
      [](PyStore& self, const PyKey& key, std::int64_t step) {
        return self.store.is_repeat(key_of(key), step);
      },
      Unlocked());
  type.def(
      "push_nothing",
      [](PyStore& self, const PyKey& key, bool finite, int priority) {
        const Omission why = finite ? Omission::kNoGradient : Omission::kNotFinite;
        return self.store.push_nothing(key_of(key), why, priority, self.waiter());
      },
      Unlocked());
  type.def("pull", [](PyStore& self, const PyKey& key, const std::vector<nb::object>& outs,
                      const Codec& codec, int priority) {
    return filling(self, outs, [&](auto& views) {
      return self.store.pull_async(key_of(key), views, {codec, priority});
    });
  });
  type.def("pull_rows", [](PyStore& self, const PyKey& key, const RowNumbers& rows,
                           const nb::object& out, const Codec& codec, int priority) {
    return filling(self, {out}, [&](auto& views) {
      return self.store.pull_rows_async(key_of(key), {rows.data(), rows.data() + rows.size()},
                                        views[0], {codec, priority});
    });
  });
}

void bind_transfers(nb::class_<PyStore>& type) {
  type.def("read_value", [](PyStore& self, const PyKey& key, const nb::object& out) {
    with_views({out},
               [&](auto& views) { self.store.read_value(key_of(key), views[0], self.waiter()); });
  });
  type.def("write_value", [](PyStore& self, const PyKey& key, const nb::object& x) {
    with_views({x},
               [&](auto& views) { self.store.write_value(key_of(key), views[0], self.waiter()); });
  });
  type.def("patch_value", [](PyStore& self, const PyKey& key, const nb::object& x) {
    with_views({x},
               [&](auto& views) { self.store.patch_value(key_of(key), views[0], self.waiter()); });
  });
  type.def("read_optimizer_state", [](PyStore& self, const PyKey& key, const std::string& name,
                                      const std::vector<nb::object>& outs) {
    return with_views(outs, [&](auto& views) {
      return self.store.read_optimizer_state(key_of(key), name, views, self.waiter());
    });
  });
  type.def("write_optimizer_state", [](PyStore& self, const PyKey& key, const std::string& name,
                                       std::uint64_t steps, const std::vector<nb::object>& arrays) {
    with_views(arrays, [&](auto& views) {
      self.store.write_optimizer_state(key_of(key), name, steps, views, self.waiter());
    });
  });
}

void bind_control(nb::class_<PyStore>& type) {
  type.def(
      "__init__",
      [](PyStore* self, PyGroup& group, bool synchronous, std::optional<std::uint64_t> staleness,
         int workers, std::vector<int> servers, std::size_t shard_above) {
        const StoreMode mode = synchronous ? StoreMode::kSync : StoreMode::kAsync;
        new (self) PyStore{group, ParameterStore(group.group(), {mode, staleness, workers,
                                                                 std::move(servers), shard_above})};
      },
      "group"_a, "synchronous"_a, "staleness"_a.none(), "workers"_a, "servers"_a, "shard_above"_a);
  type.def("ready", [](PyStore& self) { return self.store.ready(); });
  type.def("servers", [](PyStore& self) { return self.store.options().servers; });
  type.def(
      "keys", [](PyStore& self) { return self.store.keys(); }, Unlocked());
  type.def(
      "info",
      [](PyStore& self, const PyKey& key) {
        const KeyInfo info = self.store.info(key_of(key));
        return std::tuple(std::string(dtype_name(info.dtype)), info.shape, info.servers,
                          info.pushes);
      },
      Unlocked());
  type.def(
      "set_optimizer",
      [](PyStore& self, const std::string& name, const Settings& settings,
         const std::vector<PyKey>& keys) {
        return self.store.set_optimizer_async({name, settings}, keys_of(keys));
      },
      Unlocked());
  type.def(
      "update_optimizer",
      [](PyStore& self, const Settings& settings, const std::vector<PyKey>& keys) {
        return self.store.update_optimizer_async(settings, keys_of(keys));
      },
      Unlocked());
  type.def(
      "barrier", [](PyStore& self) { return self.store.barrier_async(); }, Unlocked());
  type.def(
      "fence", [](PyStore& self, const PyKey& key) { return self.store.fence_async(key_of(key)); },
      Unlocked());
  type.def(
      "close", [](PyStore& self) { return self.store.close_async(); }, Unlocked());
  type.def(
      "save",
      [](PyStore& self, const nb::bytes& path) { self.store.save(path_of(path), self.waiter()); },
      Unlocked());
  type.def(
      "load",
      [](PyStore& self, const nb::bytes& path) {
        return self.store.load(path_of(path), self.waiter());
      },
      Unlocked());
  type.def("save_state", [](PyStore& self) { return to_python(self.store.state_dict()); });
  type.def("load_state", [](PyStore& self, std::uint64_t seed, const Objects& records) {
    self.store.load_state_dict(from_python(seed, records));
  });
}

}  // namespace

void bind_store(nb::module_& module) {
  module.attr("CODEC_HEADROOM") = kv::kCodecHeadroom;
  nb::class_<Push>(module, "Push")
      .def_prop_ro(
          "future", [](const Push& self) { return self.future; }, nb::rv_policy::move)
      .def_prop_ro("skipped", [](const Push& self) { return self.skipped->load(); })
      .def_prop_ro("no_gradient", [](const Push& self) { return self.no_gradient->load(); });
  nb::class_<PyStore> type(module, "Store");
  bind_data(type);
  bind_transfers(type);
  bind_control(type);
  module.def("serve_stores",
             [](PyGroup& group, int workers) { return serve_stores(group.group(), workers); });
}

}  // namespace thinwire::python
