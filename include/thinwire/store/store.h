#pragma once

#include <atomic>
#include <span>

#include "thinwire/collective/group.h"
#include "thinwire/store/optimizer.h"

namespace thinwire {

/// A number or a name. 3 and "3" are different keys.
struct StoreKey {
  StoreKey(std::int64_t number);                               // NOLINT(google-explicit-*)
  StoreKey(int number) : StoreKey(std::int64_t{number}) {}     // NOLINT(google-explicit-*)
  StoreKey(const std::string& name);                           // NOLINT(google-explicit-*)
  StoreKey(const char* name) : StoreKey(std::string(name)) {}  // NOLINT(google-explicit-*)

  std::string text;  ///< The number, or the name in single quotes.
};

enum class StoreMode : std::uint8_t {
  kSync,   ///< A key is updated once all workers have pushed it, by the sum in order of rank.
  kAsync,  ///< Each push is an update, which is applied whole or not at all.
};

struct StoreOptions {
  StoreMode mode = StoreMode::kSync;
  /// In async mode, a pull waits while its worker is more than so many pushes ahead of another.
  std::optional<std::uint64_t> staleness;
  /// The group's first so many ranks, by default all. The rest call `serve_stores`.
  std::optional<int> workers;
  /// The ranks that hold the values. By default those that are no workers, or else all.
  std::vector<int> servers;
  /// A value with at least so many numbers is spread over the servers. No result depends on it.
  std::size_t shard_above = 1'000'000;
};

struct KeyOptions {
  /// For a push, any codec. For a pull of the whole value, it is the difference from the last such
  /// pull that is coded.
  Policy codec;
  /// Of the messages that wait to be sent, higher ones go first. Calls on one key stay in order.
  int priority = 0;
  /// For `push_rows`: whether it fails, rather than replace the value, if the key has no optimizer.
  bool needs_optimizer = false;
  /// For a push. One whose step is no higher than its key's last is ignored, and returns that last
  /// push. So a retry counts once. A push that was refused does not count, and `load` forgets all.
  std::optional<std::int64_t> step;
};

/// A push that has been encoded, so that its tensors are free again.
struct Push {
  /// Ends with the update that it is part of.
  Future future;
  /// By then, whether the whole update was skipped: a gradient was not finite, or in sync mode
  /// above fp32's largest value over the number of workers, so that the sum could overflow.
  std::shared_ptr<const std::atomic<bool>> skipped;
  /// By then, whether there was no update, because none of its workers had a gradient.
  std::shared_ptr<const std::atomic<bool>> no_gradient;
};

/// Why a push has no values.
enum class Omission : std::uint8_t {
  kNoGradient,  ///< If no worker of the update has one, the value and its state stay as they are.
  kNotFinite,   ///< The update is skipped.
};

struct KeyInfo {
  DType dtype;
  Shape shape;
  std::vector<int> servers;  ///< The ranks that hold it.
  std::uint64_t pushes;      ///< By this worker.
};

/// Values that live on servers, to which workers push gradients, and from which they pull.
///
/// A call that fails leaves the store and the group in use. What is called collective here is so
/// among the workers, and in async mode among those that remain.
class ParameterStore {
 public:
  /// Stands in for `wait`, as in `Group::split`.
  using Waiter = std::function<void(const Future&)>;

  /// A collective. It returns at once, and calls wait for the other workers.
  explicit ParameterStore(const Group& group, StoreOptions options = {});
  ParameterStore(ParameterStore&&) noexcept;
  ParameterStore& operator=(ParameterStore&&) noexcept;
  /// Fails the calls that are still running. Without `close`, its shards are lost to the others.
  ~ParameterStore();

  /// Ends once all workers are known to have the same options.
  Future ready() const;
  const StoreOptions& options() const;
  std::vector<std::string> keys() const;
  KeyInfo info(const StoreKey& key) const;

  /// A collective that stores worker 0's `x`. The key may be used once it has ended.
  Future init_async(const StoreKey& key, const TensorView& x);
  /// The same with normal values, which the servers draw: for a table that no worker could hold.
  Future init_normal_async(const StoreKey& key, DType dtype, const Shape& shape, double deviation);

  // A push blocks while eight pushes of its key are in flight. With error feedback it waits for the
  // key's previous push, and the next push waits for it. If a push that it waits for fails, it
  // throws that error and sends nothing.

  /// The sum of the tensors is this worker's gradient.
  Push push(const StoreKey& key, const std::vector<TensorView>& gradients,
            const KeyOptions& options = {}, const Waiter& waiter = {});
  /// A gradient that is zero but for these rows. They may repeat, and come in any order.
  Push push_rows(const StoreKey& key, std::span<const std::int64_t> rows, const TensorView& values,
                 const KeyOptions& options = {}, const Waiter& waiter = {});
  /// Takes this worker's place in an update without sending a gradient.
  Push push_nothing(const StoreKey& key, Omission why, int priority = 0, const Waiter& waiter = {});
  /// Whether a push with this `KeyOptions::step` would be ignored.
  bool is_repeat(const StoreKey& key, std::int64_t step) const;
  /// Each of `outs` gets the value, after this worker's earlier pushes of it.
  Future pull_async(const StoreKey& key, const std::vector<TensorView>& outs,
                    const KeyOptions& options = {});
  /// `rows` ascend, and `out` has one for each.
  Future pull_rows_async(const StoreKey& key, std::vector<std::int64_t> rows, const TensorView& out,
                         const KeyOptions& options = {});

  /// For the given keys, or else for all. It takes effect after this worker's earlier pushes. State
  /// is kept unless the optimizer is of another kind. One worker's call holds for all. If several
  /// make the same call between two barriers, only the first counts. So a slow worker that runs the
  /// same script undoes nothing. A call before a worker's first push since the barrier differs from
  /// one after it, and in sync mode so do calls in different rounds.
  Future set_optimizer_async(const Optimizer& optimizer, const std::vector<StoreKey>& keys = {});
  /// The same, but it changes only these settings of the optimizers in force.
  Future update_optimizer_async(const std::map<std::string, double>& settings,
                                const std::vector<StoreKey>& keys = {});
  /// A collective, which begins once this worker's calls have ended.
  Future barrier_async();
  /// A collective for sync mode, after pushes and their pulls, that nobody need wait for. Later
  /// pushes and pulls go on, but this worker's other calls wait until all workers have come here.
  /// So a write cannot change what a slower worker has yet to pull. All workers name the same
  /// key, whose count of pushes tells this fence from others.
  Future fence_async(const StoreKey& key);
  /// Leaves, once this worker's calls have ended. A worker that also serves goes on doing so until
  /// all have left.
  Future close_async();

  void init(const StoreKey& key, const TensorView& x) { wait(init_async(key, x)); }
  void pull(const StoreKey& key, const TensorView& out, const KeyOptions& options = {}) {
    wait(pull_async(key, {out}, options));
  }
  void set_optimizer(const Optimizer& optimizer, const std::vector<StoreKey>& keys = {}) {
    wait(set_optimizer_async(optimizer, keys));
  }
  void barrier() { wait(barrier_async()); }
  void close() { wait(close_async()); }

  /// Fetches all values, optimizers and their state into one file, which replaces `path` only once
  /// it is whole. One worker calls it. The file has each push wholly or not at all.
  void save(const std::string& path, const Waiter& waiter = {});
  /// A collective, in which worker 0 reads the file. Keys that are missing are made. If the file is
  /// damaged or does not fit, nothing changes. Returns its keys.
  std::vector<std::string> load(const std::string& path, const Waiter& waiter = {});

  // One worker reads or writes one key, after its own earlier calls. Tensors are contiguous, on the
  // CPU and of the key's shape. A read sees each push wholly or not at all. Of several workers'
  // equal writes, after the same number of their own pushes, only the first counts.

  void read_value(const StoreKey& key, const TensorView& out, const Waiter& waiter = {});
  /// Replaces the value, and keeps the optimizer's state.
  void write_value(const StoreKey& key, const TensorView& x, const Waiter& waiter = {});
  /// The same for a floating-point key, but where `x` is NaN the value stays as it is.
  void patch_value(const StoreKey& key, const TensorView& x, const Waiter& waiter = {});
  /// Returns the count of updates, or 0 if the key has no state of that kind of optimizer. The
  /// arrays are SGD's momentum, Adam's two moments and AMSGrad's maximum, or Adagrad's sum without
  /// its initial value.
  std::uint64_t read_optimizer_state(const StoreKey& key, const std::string& optimizer,
                                     const std::vector<TensorView>& outs,
                                     const Waiter& waiter = {});
  /// With no steps and no arrays, the optimizer starts afresh.
  void write_optimizer_state(const StoreKey& key, const std::string& optimizer, std::uint64_t steps,
                             const std::vector<TensorView>& arrays, const Waiter& waiter = {});

  /// What this worker's codecs remember, once its calls have ended. It is loaded after the keys.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

  /// As `Group::wait`.
  void wait(const Future& future) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Serves all stores that the group's first `workers` ranks make. It ends once those have gone.
Future serve_stores(const Group& group, int workers);

}  // namespace thinwire
