#pragma once

#include "thinwire/codec/policy.h"
#include "thinwire/codec/streams.h"
#include "thinwire/core/future.h"
#include "thinwire/gossip/schedules.h"

namespace thinwire {

struct WindowOptions {
  /// Whether slots begin as zeros, and not as copies of the rank's own tensor.
  bool zero_init = false;
  /// Whether a number p, at first 1, shares whatever befalls the tensor.
  bool push_sum = false;
};

struct TransferOptions {
  /// The neighbours, and what the values are multiplied by for each. By default, all with 1.
  std::optional<Weights> peers;
  /// In a put or an accumulate, the tensor is then multiplied by this, in place.
  double self_weight = 1;
  Policy codec;
  /// In place of `codec`, for some neighbours.
  std::map<int, Policy> peer_codecs;
  /// As in `AverageOptions`, for a lossy accumulate under push-sum.
  std::optional<double> rate;
  /// Whether each neighbour holds the transfer back until this rank's lock there is free.
  bool require_mutex = false;
};

struct UpdateOptions {
  /// The weights of the tensor and of the slots. By default, those of the topology.
  std::optional<topology::Round> round;
  /// Whether the slots that took part are then zeroed.
  bool reset = false;
  /// Gets the result, while the tensor and p stay as they are.
  std::optional<TensorView> out;
  bool require_mutex = false;
  /// Whether a source that was lost is an error. One that closed its group never is.
  bool needs_sources = true;
};

/// Each window has a lock for every ordered pair of ranks, which either of the two may hold.
struct LockOptions {
  /// By default the destinations, or with `for_self` the sources.
  std::optional<std::vector<int>> ranks;
  /// Takes their locks on this rank, and not this rank's on them.
  bool for_self = false;
  /// By default, the group's.
  std::optional<Duration> timeout;
};

/// A tensor, and beside it a slot for each source, which that source writes by itself. The group's
/// thread serves the neighbours, whatever the caller is doing.
///
/// A rank's calls on a window run one after the other, and each is applied whole. One that fails
/// leaves the window and the group in use.
class Window {
 public:
  Window(Window&&) noexcept;
  Window& operator=(Window&&) noexcept;
  /// Lets go of the tensor. If the window was not freed, the neighbours' calls on it fail.
  ~Window();

  /// Ends once every rank has the window.
  Future ready() const;

  /// Sets this rank's slot on each destination to `t`, which is like the window's tensor.
  Future put_async(TensorView t, const TransferOptions& options = {});
  /// Adds `t` to it instead. Under push-sum, the share of a destination that fails stays in `t`.
  /// So do all shares while p is so small that `t` would underflow.
  Future accumulate_async(TensorView t, const TransferOptions& options = {});
  /// Sets each source's slot here to that source's tensor.
  Future get_async(const TransferOptions& options = {});
  /// Replaces the tensor by a weighted sum of itself and the slots. After lossy puts or gets, an
  /// update that averages takes the step of `Gossip::average`, so that the ranks' mean is kept.
  Future update_async(const UpdateOptions& options = {});
  /// Empties all slots into the tensor. `x`, if given, is the tensor with its present stream.
  Future collect_async(bool require_mutex = true, std::optional<TensorView> x = {});

  /// Takes all the locks, in ascending order, or none. They are advisory, and not re-entrant. If a
  /// holder is lost, the next to ask gets a `PeerLostError`, and the lock is free.
  Future lock_async(const LockOptions& options = {});
  Future unlock_async(const LockOptions& options = {});

  /// A collective, which waits for the calls that all ranks have started.
  Future free_async();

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

  double p() const;
  /// For each source, the writes to its slot since an update last read it.
  std::map<int, std::uint64_t> versions() const;

  /// All but the tensor itself. Every rank must save, and load, while no call is running on any.
  StateDict state_dict() const;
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
