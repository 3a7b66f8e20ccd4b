#pragma once

// Atomic, totally ordered operations across the servers of one key, for async mode.

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

namespace thinwire::kv {

/// Makes the servers of one key run each worker's operation on all servers or on none, and all
/// operations in the same order. The first server is the leader. It orders an operation once every
/// server has received its whole part, so the worker may die at any moment.
class Sequencer {
 public:
  /// A message between the servers. It is sent as raw bytes.
  struct Notice {
    enum class Type : std::uint32_t {
      kReady,  ///< To the leader: the sender has another operation of the worker.
      kRun,    ///< From the leader: run the worker's oldest operation.
      kAbort,  ///< Either way: the worker can no longer reach the server `lost`.
    };

    Type type;
    std::int32_t worker;
    std::int32_t lost = -1;
  };

  /// How the sequencer reaches its owner.
  struct Callbacks {
    /// Sends a notice. Notices to one server must arrive in order.
    std::function<void(int server, const Notice&)> send;
    /// Reports that none of the worker's remaining operations will run.
    std::function<void(int worker, int lost)> on_abort;
  };

  /// `rank` is one of `servers`.
  Sequencer(int rank, std::vector<int> servers, int workers, Callbacks callbacks);

  int rank() const { return rank_; }
  const std::vector<int>& servers() const { return servers_; }

  /// Queues this server's part of an operation. Every server must submit a worker's operations in
  /// the same order.
  void submit(int worker, std::function<void()> operation);
  /// Drops the worker's unordered and future operations on all servers.
  void abort(int worker, int lost);
  /// Handles a notice from `server`. Throws `DecodeError` if the notice breaks the protocol.
  void receive(int server, const Notice& notice);

 private:
  struct Worker {
    std::deque<std::function<void()>> pending;  ///< Operations that wait for the leader's order.
    std::vector<std::size_t> ready;  // On the leader: each server's count of unordered operations.
    bool aborted = false;
  };

  int leader() const { return servers_.front(); }
  void send_to_followers(const Notice& notice) const;
  void count_ready(int worker, std::size_t server_index);
  void run_next(int worker);
  void drop(int worker, int lost);

  const int rank_;
  const std::vector<int> servers_;
  const Callbacks callbacks_;
  std::vector<Worker> workers_;
};

}  // namespace thinwire::kv
