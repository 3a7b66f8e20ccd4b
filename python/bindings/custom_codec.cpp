// Runs codecs that are written in Python. These are the only Python calls on the library's threads.

#include "custom_codec.h"

#include <cstring>
#include <utility>

#include "core/blocking.h"
#include "core/require.h"
#include "core/text.h"
#include "thinwire/codec/custom.h"

namespace thinwire::python {
namespace {

// Leaves the release to the main thread, because the caller may hold a lock and must not wait for
// the GIL. If Python's queue of such calls is full, the object leaks.
void release_later(PyObject* object) {
  const auto release = [](void* pointer) {
    Py_DECREF(static_cast<PyObject*>(pointer));
    return 0;
  };
  if (Py_IsInitialized() != 0) Py_AddPendingCall(release, object);
}

void wait_without_gil(const std::function<void()>& wait) {
  if (PyGILState_Check() == 0) return wait();
  const nb::gil_scoped_release unlocked;
  wait();
}

// Keeps Python's cycle collector from running inside a codec. It could finalize a window or a group
// there, which would then wait for the very event loop that runs the codec. Needs the GIL.
class CollectorPause {
 public:
  CollectorPause() {
    if (active_++ == 0) was_enabled_ = PyGC_Disable() != 0;
  }
  ~CollectorPause() {
    if (active_ > 1) {
      --active_;
    } else {
      end_all();
    }
  }
  CollectorPause(const CollectorPause&) = delete;

  /// For a forked child, which has none of the threads that would end their pauses.
  static void end_all() {
    if (std::exchange(active_, 0) > 0 && was_enabled_) PyGC_Enable();
  }

 private:
  static inline int active_ = 0;
  static inline bool was_enabled_ = false;
};

// Calls the `_Adapter` of thinwire/_codec/custom.py, whose methods take and return plain bytes. The
// arguments are copies, so the codec may change or keep them.
class PyCodec final : public CustomCodec {
 public:
  PyCodec(std::string name, nb::object adapter)
      : name_(std::move(name)), adapter_(std::move(adapter)) {}

  std::size_t encoded_size(std::size_t count) const override {
    return nb::cast<std::size_t>(adapter_.attr("encoded_size")(count));
  }

  void encode(std::span<const float> values, std::uint64_t seed,
              std::span<std::byte> out) const override {
    call("encode", std::as_bytes(values), values.size(), seed, out);
  }

  void decode(std::span<const std::byte> data, std::uint64_t seed,
              std::span<float> out) const override {
    call("decode", data, out.size(), seed, std::as_writable_bytes(out));
  }

 private:
  void call(const char* method, std::span<const std::byte> input, std::size_t count,
            std::uint64_t seed, std::span<std::byte> output) const {
    const nb::gil_scoped_acquire locked;
    const CollectorPause pause;
    try {
      const auto result = nb::cast<nb::bytes>(
          adapter_.attr(method)(nb::bytearray(input.data(), input.size()), count, seed));
      require(result.size() == output.size(), "its encoded_size has changed");
      if (!output.empty()) std::memcpy(output.data(), result.data(), output.size());
    } catch (const nb::python_error& error) {
      const nb::str description = nb::repr(error.value());
      throw PyCodecError(
          cat("the codec '", name_, "' failed to ", method, ": ", description.c_str()),
          error.value());
    }
  }

  std::string name_;
  nb::object adapter_;
};

}  // namespace

PyCodecError::PyCodecError(const std::string& message, nb::handle exception)
    : CodecError(message), exception_(exception.inc_ref().ptr(), release_later) {}

void PyCodecError::restore() const {
  PyErr_SetObject(nb::handle(exception_.get()).type().ptr(), exception_.get());
}

void bind_custom_codec(nb::module_& module) {
  nb::module_::import_("os").attr("register_at_fork")(
      "after_in_child"_a = nb::cpp_function(CollectorPause::end_all));
  module.def("register_codec", [](const std::string& name, nb::object adapter) {
    set_blocking_hook(wait_without_gil);
    register_codec(name, std::make_shared<PyCodec>(name, std::move(adapter)));
  });
}

}  // namespace thinwire::python
