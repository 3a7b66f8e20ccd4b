#pragma once

#include <deque>

#include "bindings.h"
#include "thinwire/collective/group.h"
#include "thinwire/transport/carrier.h"

namespace thinwire::python {

/// The input, its codec, its key, and the output or None.
using PyPart = std::tuple<nb::object, Codec, std::string, std::optional<nb::object>>;

/// Raises KeyboardInterrupt after Ctrl-C. It needs the GIL.
void answer_signals();

/// Raises ValueError unless they are positive.
Duration from_seconds(double seconds);

/// Lets go of the GIL, and answers Ctrl-C.
void wait_interruptibly(const Future& future);

/// Keeps each tensor alive until its operation has ended, whatever becomes of the caller's
/// references. The library's own threads never need the GIL, so Python cannot stall them.
class Loans {
 public:
  template <class Start>
  Future submit(const std::vector<PyPart>& given, Start start) {
    std::vector<Borrowed> tensors;
    std::vector<Part> parts;
    for (const auto& [x, codec, key, out] : given) {
      parts.push_back({tensors.emplace_back(Borrowed::from(x)).view, codec, key});
      if (out) parts.back().out = tensors.emplace_back(Borrowed::from(*out)).view;
    }
    release_ended();
    const Future future = start(std::move(parts));  // It may let go of the GIL.
    return running_.emplace_back(future, std::move(tensors)).first;
  }

  void wait(const Future& future);
  void release_ended();

 private:
  std::deque<std::pair<Future, std::vector<Borrowed>>> running_;
};

class PyGroup : public Loans {
 public:
  explicit PyGroup(Group group) : group_(std::move(group)) {}

  Group& group() { return group_; }
  void wait(const Future& future);
  void close(bool drain);

 private:
  Group group_;  // As a member, it stops before the tensors go.
};

/// One that leaves its transfers to the Python threads that serve `errands`.
std::unique_ptr<Carrier> make_carrier(nb::handle errands);

}  // namespace thinwire::python
