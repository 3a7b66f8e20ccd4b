#pragma once

#include <deque>

#include "bindings.h"
#include "thinwire/collective/group.h"
#include "thinwire/transport/carrier.h"

namespace thinwire::python {

/// The input, its codec, its key, and the output or None.
using PyPart = std::tuple<nb::object, Codec, std::string, std::optional<nb::object>>;
using Parts = std::vector<PyPart>;

/// Raises KeyboardInterrupt after Ctrl-C. It needs the GIL.
void answer_signals();

/// Raises ValueError unless they are positive.
Duration from_seconds(double seconds);

/// Lets go of the GIL, and answers Ctrl-C.
void wait_interruptibly(const Future& future);

/// Python tensors, whose memory stays valid while this lives. Destroy it with the GIL held.
class BorrowedTensors {
 public:
  TensorView add(nb::handle x) { return tensors_.emplace_back(TensorRef::from(x)).view; }

  Part add(const PyPart& given) {
    const auto& [x, codec, key, out] = given;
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

/// Calls `use`, without the GIL, on a tensor, a part or a list of either in its C++ form.
template <class Given, class Use>
auto with_views(const Given& given, Use use) {
  BorrowedTensors tensors;
  const auto views = tensors.add(given);
  const nb::gil_scoped_release unlocked;
  return use(views);
}

/// Keeps each tensor alive until its operation has ended, whatever becomes of the caller's
/// references. The library's own threads never need the GIL, so Python cannot stall them.
class KeepAlive {
 public:
  /// Calls `start` on a tensor, a part or a list of either in its C++ form.
  template <class Given, class Start>
  Future submit(const Given& given, Start start) {
    BorrowedTensors tensors;
    auto views = tensors.add(given);
    release_ended();
    const Future future = start(std::move(views));  // It may let go of the GIL.
    return running_.emplace_back(future, std::move(tensors)).first;
  }

  void wait(const Future& future);
  void release_ended();

 private:
  std::deque<std::pair<Future, BorrowedTensors>> running_;
};

/// `Group` is the last base, so that it stops before the tensors go.
class PyGroup : public KeepAlive, public Group {
 public:
  explicit PyGroup(Group group) : Group(std::move(group)) {}

  void wait(const Future& future);
  void close(bool drain);
};

/// One that leaves its transfers to the Python threads that serve `transfers`.
std::unique_ptr<Carrier> make_carrier(nb::handle transfers);

}  // namespace thinwire::python
