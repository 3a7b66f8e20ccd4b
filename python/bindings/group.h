#pragma once

// The Python side of a group, and the helpers that keep tensors alive during its operations.

#include <deque>

#include "bindings.h"
#include "thinwire/collective/group.h"
#include "thinwire/transport/carrier.h"

namespace thinwire::python {

/// A `Part` as Python passes it: the input, its codec, its key, and the output or None.
using PyPart = std::tuple<nb::object, Codec, std::string, std::optional<nb::object>>;
using Parts = std::vector<PyPart>;

/// Runs Python's signal handlers, and so raises KeyboardInterrupt after Ctrl-C. Needs the GIL.
void check_signals();

/// Converts a timeout, capped at `GroupOptions::kLongestTimeout`. Raises ValueError unless
/// `seconds` is positive.
Duration from_seconds(double seconds);

/// Waits for `future` without the GIL, and checks for Ctrl-C meanwhile.
void wait_interruptibly(const Future& future);

/// Converts Python tensors to views, and keeps their memory valid. Destroy it with the GIL held.
class TensorRefs {
 public:
  TensorView add(nb::handle x) { return tensors_.emplace_back(TensorRef::from(x)).view; }

  Part add(const PyPart& py_part) {
    const auto& [x, codec, key, out] = py_part;
    Part part{add(x), codec, key};
    if (out) part.out = add(*out);
    return part;
  }

  template <class Item>
  auto add(const std::vector<Item>& items) {
    std::vector<decltype(add(items[0]))> added;
    added.reserve(items.size());
    for (const Item& item : items) added.push_back(add(item));
    return added;
  }

 private:
  std::vector<TensorRef> tensors_;
};

/// Converts `inputs` (a tensor, a part, or a list of either) to its C++ form, and calls `use` on
/// the result without the GIL.
template <class Inputs, class Use>
auto with_views(const Inputs& inputs, Use use) {
  TensorRefs tensors;
  const auto views = tensors.add(inputs);
  const nb::gil_scoped_release unlocked;
  return use(views);
}

/// Keeps each tensor alive until its operation has finished, even if the caller drops its own
/// references. Only Python threads release tensors, so the library's threads never need the GIL,
/// and Python cannot stall them.
class KeepAlive {
 public:
  /// Converts `inputs` (a tensor, a part, or a list of either) to its C++ form, and calls `start`
  /// on the result. Keeps the tensors until the future that `start` returns is done.
  template <class Inputs, class Start>
  Future submit(const Inputs& inputs, Start start) {
    TensorRefs tensors;
    auto views = tensors.add(inputs);
    release_finished();
    const Future future = start(std::move(views));  // This may release the GIL.
    return running_.emplace_back(future, std::move(tensors)).first;
  }

  void wait(const Future& future);
  /// Drops the tensors of the operations that have finished.
  void release_finished();

 private:
  std::deque<std::pair<Future, TensorRefs>> running_;
};

/// A group that keeps its operations' tensors alive. `Group` is the last base, so that it stops
/// before the tensors are released.
class PyGroup : public KeepAlive, public Group {
 public:
  explicit PyGroup(Group group) : Group(std::move(group)) {}

  void wait(const Future& future);
  void close(bool drain);
};

/// Returns a carrier that hands its transfers to the Python threads that serve the `TransferQueue`
/// `transfers`.
std::unique_ptr<Carrier> make_carrier(nb::handle transfers);

}  // namespace thinwire::python
