#pragma once

// The state behind a `Window`.

#include "collective/group_state.h"
#include "gossip/window_protocol.h"

namespace thinwire {

/// The part of a window that callers' threads use. It is created and changed under the group's
/// lock.
struct Window::State {
  State(std::shared_ptr<Group::State> group, std::shared_ptr<const topology::Round> topology_round,
        const std::string& name, TensorView x, const WindowOptions& options);

  /// Queues `run` as a job. On a GPU, the job waits for the streams of the window's tensor and of
  /// `other_tensor`.
  Future submit(std::string_view name, const std::optional<TensorView>& other_tensor,
                std::function<void(gossip::WindowProtocol&)> run);
  /// A put, or an accumulate.
  Future send(TensorView t, const TransferOptions& options, bool accumulates);
  /// Validates the options, and returns a delivery for each chosen destination if `outgoing`, or
  /// else for each chosen source.
  std::vector<gossip::WindowProtocol::Delivery> plan_deliveries(const TransferOptions& options,
                                                                bool outgoing) const;
  /// Returns the locks in ascending order, so that ranks cannot deadlock.
  std::vector<gossip::WindowProtocol::LockId> lock_ids(const LockOptions& options) const;
  void check_matches_window(const TensorView& t) const;
  /// Calls `read` on the window's memory, on the event loop, and returns its result.
  template <class Result>
  Result read_on_loop(Result (gossip::WindowMemory::*read)() const) const {
    Result result{};
    const auto guard = group->lock();
    group->run_on_loop([&] { result = (protocol->memory().*read)(); });
    return result;
  }

  const std::shared_ptr<Group::State> group;
  /// This rank's weights in the topology.
  const std::shared_ptr<const topology::Round> topology_round;
  const TensorView x;
  const bool push_sum;
  std::shared_ptr<gossip::WindowProtocol> protocol;
  std::optional<Future> ready;
  /// Reset when the window is freed. `Gossip` holds a weak pointer, and so knows that the name is
  /// free again.
  std::shared_ptr<const void> name_token = std::make_shared<int>();
};

}  // namespace thinwire
