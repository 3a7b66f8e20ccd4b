#pragma once

// Windows: one-sided communication between neighbours, for asynchronous gossip.

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/future.h"
#include "thinwire/gossip/schedules.h"

namespace thinwire {

/// Options of `Gossip::window`.
struct WindowOptions {
  /// Whether the slots start as zeros, rather than as copies of this rank's tensor.
  bool zero_init = false;
  /// Whether the window keeps push-sum's weight p. It starts at 1, and is sent, scaled and summed
  /// together with the tensor.
  bool push_sum = false;
};

/// Options of a put, an accumulate or a get.
struct TransferOptions {
  /// The neighbours that take part, each with the factor by which the values are multiplied. By
  /// default, all neighbours, with factor 1.
  std::optional<Weights> peers;
  /// After a put or an accumulate, the tensor that was sent is multiplied by this, in place.
  double self_weight = 1;
  Policy codec;  ///< A codec, or a policy that picks one.
  /// Codecs for single neighbours, in place of `codec`.
  std::map<int, Policy> peer_codecs;
  /// As in `AverageOptions`, for a lossy accumulate under push-sum.
  std::optional<double> rate;
  /// Whether each neighbour delays the transfer until this rank's lock there is free.
  bool require_mutex = false;
};

/// Options of `Window::update`.
struct UpdateOptions {
  /// The weights of the tensor and of the slots. By default, those of the topology.
  std::optional<topology::Round> round;
  /// Whether the slots that took part are then zeroed.
  bool reset = false;
  /// If set, the result goes here, and the window's tensor and p stay unchanged.
  std::optional<TensorView> out;
  /// Whether the update first takes the sources' locks on this rank, and holds them until it ends.
  bool require_mutex = false;
  /// Whether a lost source is an error. A source that closed its group is never an error.
  bool needs_sources = true;
};

/// Options of `lock_async` and `unlock_async`. Each window has a lock for every ordered pair of
/// ranks, which either of the two ranks may hold.
struct LockOptions {
  /// The other rank of each lock. By default the destinations, or with `for_self` the sources.
  std::optional<std::vector<int>> ranks;
  /// Whether to take those ranks' locks on this rank, rather than this rank's locks on them.
  bool for_self = false;
  /// How long to wait for the locks. By default, the group's timeout.
  std::optional<Duration> timeout;
};

/// A tensor, together with one slot for each source, which that source writes without any call on
/// this rank. The group's thread serves the neighbours, whatever the caller is doing.
/// `Gossip::window` creates a window.
///
/// A rank's calls on a window run one after the other, and each is applied atomically. A call
/// throws `std::invalid_argument` for an invalid argument, a freed window or a closed group.
/// Waiting for its future throws `PeerLostError` if a neighbour has gone, `TimeoutError` if a lock
/// is not granted in time, `MismatchError` if the ranks' states do not match, and
/// `std::invalid_argument` if a lock is misused. The window and the group stay usable after such a
/// failure, unless the call was a collective.
class Window {
 public:
  Window(Window&&) noexcept;
  Window& operator=(Window&&) noexcept;
  /// Releases the tensor. If the window was not freed, the neighbours' calls on it fail.
  ~Window();

  /// Returns a future that completes once every rank has created the window.
  Future ready() const;

  /// Sets this rank's slot on each destination to `t`, which must have the dtype, shape and device
  /// of the window's tensor.
  Future put_async(TensorView t, const TransferOptions& options = {});
  /// Like `put_async`, but adds `t` to the slots. Under push-sum, the share of a destination that
  /// fails stays in `t`. So do all shares while p is so small that `t` would underflow.
  Future accumulate_async(TensorView t, const TransferOptions& options = {});
  /// Sets each source's slot on this rank to that source's tensor.
  Future get_async(const TransferOptions& options = {});
  /// Replaces the tensor by a weighted sum of itself and the slots. After lossy puts or gets, an
  /// update that averages takes the step of `Gossip::average`, so that the ranks' mean is kept.
  Future update_async(const UpdateOptions& options = {});
  /// Adds all slots to the tensor, and zeroes them. A lost source is not an error.
  /// @param require_mutex As in `UpdateOptions`.
  /// @param x If given, the window's tensor, with the CUDA stream that now uses it.
  Future collect_async(bool require_mutex = true, std::optional<TensorView> x = {});

  /// Takes all the locks, in ascending order, or none of them. Locks are advisory, and not
  /// re-entrant. If a holder is lost, the next rank to ask gets a `PeerLostError`, and the lock is
  /// then free.
  Future lock_async(const LockOptions& options = {});
  /// Releases the locks, which this rank must hold.
  Future unlock_async(const LockOptions& options = {});

  /// A collective that frees the window, after the calls that all ranks have started on it.
  Future free_async();

  /// The blocking forms. Each starts its `_async` call, waits, and throws that call's errors.
  void put(TensorView t, const TransferOptions& options = {}) {
    wait(put_async(std::move(t), options));
  }
  void accumulate(TensorView t, const TransferOptions& options = {}) {
    wait(accumulate_async(std::move(t), options));
  }
  void get(const TransferOptions& options = {}) { wait(get_async(options)); }
  void update(const UpdateOptions& options = {}) { wait(update_async(options)); }
  void collect() { wait(collect_async()); }
  void free() { wait(free_async()); }

  /// Returns push-sum's weight p. Throws `std::invalid_argument` for a window without `push_sum`.
  double p() const;
  /// Returns, for each source, the number of writes to its slot since an update last read the slot.
  std::map<int, std::uint64_t> versions() const;

  /// Returns the window's state, except for the tensor itself. Every rank must save, and later
  /// load, while no call is running on any rank.
  StateDict state_dict() const;
  /// Restores what `state_dict` returned on the same rank.
  /// @throws std::invalid_argument if a call is running, or the state is for other sources.
  /// @throws DecodeError if the state is damaged, or does not come from a window like this one.
  void load_state_dict(const StateDict& state);

  /// As `Group::wait`.
  void wait(const Future& future) const;

 private:
  friend class Gossip;
  struct State;
  explicit Window(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace thinwire
