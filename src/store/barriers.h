#pragma once

// The server's side of barriers.

#include "store/shard_updater.h"

namespace thinwire::kv {

/// Barriers among a store's workers. Each checks that all workers called the same operation. Unlike
/// a collective of the group, a barrier that fails leaves the group usable, and in async mode it
/// does not wait for workers that have departed.
class Barriers {
 public:
  explicit Barriers(const WorkerSet& worker_set) : worker_set_(worker_set) {}

  /// One worker's entry into a barrier.
  struct Arrival {
    std::string description;   ///< Names the operation. It must be equal on all workers.
    Buffer payload;            ///< Every worker receives worker 0's.
    bool needs_worker0;        ///< Whether the barrier fails without worker 0, even in async mode.
    std::exception_ptr error;  ///< If set, every worker raises it.
    RpcService::ResponseCallback respond;
    Duration since;  ///< The time of arrival.
  };

  /// Adds a worker to a barrier, and completes the barrier if no other worker is missing.
  void arrive(const std::string& barrier_id, int worker, Arrival arrival);
  /// Completes or fails the barriers that no longer need to wait, as after a worker has departed.
  void release();
  /// Fails the barriers that no worker has entered since `deadline`.
  void expire(Duration deadline);

 private:
  using Barrier = std::map<int, Arrival>;  ///< By worker.

  std::vector<int> missing_workers(const Barrier& barrier) const;
  /// Responds to all workers if the barrier is complete or has failed. Returns whether it did.
  bool try_complete(const Barrier& barrier) const;

  const WorkerSet& worker_set_;
  std::map<std::string, Barrier> barriers_;
};

}  // namespace thinwire::kv
