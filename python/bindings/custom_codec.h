#pragma once

// The error by which an exception of a Python codec crosses the library's threads.

#include <memory>

#include "bindings.h"
#include "thinwire/core/error.h"

namespace thinwire::python {

/// Other ranks get the message, and this rank's caller gets the original Python exception. Unlike
/// `nb::python_error`, it can be read, copied and destroyed without the GIL, and raised many times.
class PyCodecError : public CodecError {
 public:
  /// Needs the GIL.
  PyCodecError(const std::string& message, nb::handle exception);

  /// Makes the original exception the current Python error. Needs the GIL.
  void restore() const;

 private:
  std::shared_ptr<PyObject> exception_;
};

}  // namespace thinwire::python
