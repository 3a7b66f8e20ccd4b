#pragma once

// The parameter server, after Li et al., "Scaling Distributed Machine Learning with the Parameter
// Server" (OSDI 2014). This comment explains all of src/store.
//
// Each key's value is split by rows into pieces, and runs of pieces form shards, one on each of the
// key's servers (placement.h). A worker encodes a gradient piece by piece (pushes.cpp), and its
// `Client` sends the pieces as RPC requests (wire.h). On a server, the key's `ShardUpdater` decides
// when its `Shard` runs the optimizer. In sync mode a piece is updated once all workers have pushed
// it, by the sum in rank order. In async mode each push is an update, which a `Sequencer` applies
// on all of the key's servers or on none. A pull (pulls.cpp) waits on the server for the worker's
// own earlier pushes. With a bound on staleness it also waits for workers that lag too far behind,
// as in Ho et al.'s stale synchronous parallel model (NIPS 2013). A lossy pull carries the delta
// from the worker's previous lossy pull, so errors do not accumulate.
//
// Servers also run the workers' barriers (barriers.h). If several workers make the same write or
// optimizer call, only the first takes effect (repeated_calls.h). For a checkpoint, each shard
// takes a copy-on-write snapshot (snapshot.h), which one worker streams to a file (checkpoint.cpp).

#include "store/barriers.h"
#include "store/repeated_calls.h"

namespace thinwire::kv {

/// Serves one rank's shards of one store, on the event loop. It learns the store's configuration,
/// keys and optimizers from the workers' requests.
class Server final : public RpcService::Handler, public std::enable_shared_from_this<Server> {
 public:
  Server(RpcService& service, std::uint64_t address, int rank, int group_size)
      : service_(&service), address_(address), rank_(rank), group_size_(group_size) {}

  std::size_t max_payload_size() const override { return max_payload_size_; }
  void serve(int peer, Message request, RpcService::ResponseCallback respond) override;
  void on_departure(int peer) override;
  void on_stop(const std::exception_ptr& error) override;
  bool idle() const override { return true; }

 private:
  void configure(const StoreConfig& config);
  void enter_barrier(int peer, const std::string& barrier_id, ByteReader& reader, Buffer payload,
                     RpcService::ResponseCallback respond);
  /// Creates this server's shard of a key.
  void declare(const std::string& key, ByteReader& reader);
  /// Sends a notice of the key's sequencer to another server.
  void notify(const std::string& key, int server, const Sequencer::Notice& notice);
  void on_server_lost(ShardUpdater& updater, int server);
  /// `digest` identifies the request among those of all workers.
  void write(int peer, std::uint64_t digest, const std::string& key, ByteReader& reader,
             const Buffer& payload);
  Message serve_optimizer_request(int peer, std::uint64_t digest, ByteReader& reader);
  void change_optimizers(const Optimizers& optimizers, bool is_partial);
  void pull(int peer, ShardUpdater& updater, ByteReader& reader, const Buffer& payload,
            RpcService::ResponseCallback respond);
  /// Records a worker's departure, and stops the server once all workers have departed.
  void record_departure(int worker, const std::exception_ptr& loss);
  /// Runs periodically. Fails the requests that have timed out, and sends keepalives to the workers
  /// that still wait.
  void check_timeouts();

  ShardUpdater& updater_of(const std::string& key);
  const Optimizer& optimizer_of(const std::string& key) const;
  Duration now() const { return service_->loop().now(); }

  RpcService* service_;  // Null once stopped.
  const std::uint64_t address_;
  const int rank_;
  const int group_size_;

  WorkerSet worker_set_;
  Barriers barriers_{worker_set_};
  std::map<std::string, ShardUpdater> keys_;
  Optimizers optimizers_{{"", {}}};
  RepeatedCalls writes_;
  RepeatedCalls optimizer_calls_;
  std::size_t max_payload_size_ = Frame::kMaxSize;
  // Completes the `close` of this rank's own worker, which waits until all workers have left.
  RpcService::ResponseCallback pending_local_close_;

  // By worker. Each pending response holds a copy, so `use_count` shows who is waiting.
  std::vector<std::shared_ptr<int>> response_tokens_;
  int checks_ = 0;  ///< Calls of `check_timeouts` so far.
  Duration last_request_{};
  Duration last_progress_{};  // The last request other than a barrier or a pull, which only wait.
};

}  // namespace thinwire::kv
