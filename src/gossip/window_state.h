#pragma once

#include "collective/group_state.h"
#include "gossip/window_protocol.h"

namespace thinwire {

/// The callers' side of a window. It is made, and changed, under the group's lock.
struct Window::State {
  State(std::shared_ptr<Group::State> group, std::shared_ptr<const topology::Round> usual,
        const std::string& name, TensorView x, const WindowOptions& options);

  /// The job waits for the streams of the window's tensor, and of `also`.
  Future submit(std::string_view name, const std::optional<TensorView>& also,
                std::function<void(gossip::WindowProtocol&)> run);
  Future send(TensorView t, const TransferOptions& options, bool adds);
  std::vector<gossip::WindowProtocol::Delivery> deliveries(const TransferOptions& options,
                                                           bool outgoing) const;
  std::vector<gossip::WindowProtocol::LockName> lock_names(const LockOptions& options) const;
  void check_like_x(const TensorView& t) const;
  /// Calls `read` on the window's memory, on the event loop, and returns its result.
  template <class Result>
  Result on_loop(Result (gossip::WindowMemory::*read)() const) const {
    Result result{};
    const auto held = group->lock();
    group->run_on_loop([&] { result = (protocol->memory().*read)(); });
    return result;
  }

  const std::shared_ptr<Group::State> group;
  const std::shared_ptr<const topology::Round> usual;  ///< The topology's weights.
  const TensorView x;
  const bool push_sum;
  std::shared_ptr<gossip::WindowProtocol> protocol;
  std::optional<Future> ready;
  /// Dropped when the window is freed, by which its name is.
  std::shared_ptr<const void> life = std::make_shared<int>();
};

}  // namespace thinwire
