#pragma once

// The requests and responses by which ranks use each other's windows.

#include <set>

#include "codec/gpu/runtime.h"
#include "core/activity.h"
#include "gossip/locks.h"
#include "gossip/window_memory.h"
#include "transport/rpc_service.h"

namespace thinwire::gossip {

/// One rank's end of a window. It runs that rank's calls, one at a time, and serves the peers'
/// requests. It is created on the caller's thread, and then lives on the event loop.
class WindowProtocol final : public RpcService::Handler,
                             public std::enable_shared_from_this<WindowProtocol> {
 public:
  struct Settings {
    std::string name;
    std::uint64_t address;  ///< The RPC address, which is the same on all ranks.
    int rank;
    std::vector<int> sources;
    std::vector<int> destinations;
    Duration timeout;
  };

  /// One queued call of this rank.
  struct Job {
    /// Calls `send`, `fetch`, `update`, `lock` or `unlock`, each of which ends the job, now or
    /// later.
    std::function<void(WindowProtocol&)> run;
    Promise promise;
    trace::Activity activity;
    /// The job waits for these events before it runs.
    std::vector<std::unique_ptr<gpu::Event>> inputs;
  };

  /// The rank that owns a lock, and the peer that the lock is for.
  using LockId = std::pair<int, int>;
  using Delivery = WindowMemory::Delivery;

  WindowProtocol(Settings settings, WindowMemory memory)
      : settings_(std::move(settings)), memory_(std::move(memory)) {}

  const Settings& settings() const { return settings_; }
  WindowMemory& memory() { return memory_; }

  /// Starts serving the peers. This rank's own jobs wait for `resume`.
  void open(RpcService& service);
  /// Lets the next job start.
  void resume();
  /// Fails all queued and future jobs, and releases their tensors.
  void close(const std::exception_ptr& error);
  void enqueue(Job job);

  /// A put, or an accumulate. With `locked`, each destination waits for this rank's lock there.
  void send(const TensorView& t, double self_weight, std::vector<Delivery> deliveries,
            bool accumulates, bool locked);
  /// A get. Uses only the peer, the weight and the codec of each delivery.
  void fetch(const std::vector<Delivery>& deliveries, bool locked);
  void update(const UpdateOptions& options, bool by_topology);
  void lock(const std::vector<LockId>& ids, Duration timeout);
  void unlock(const std::vector<LockId>& ids);

  std::size_t max_payload_size() const override;
  void serve(int peer, RpcService::Message request, RpcService::ResponseCallback respond) override;
  void on_departure(int peer) override;
  void on_stop(const std::exception_ptr& error) override;
  bool idle() const override { return jobs_.empty(); }

 private:
  enum class Opcode : std::uint32_t { kPut, kAccumulate, kGet, kLock, kUnlock };

  /// The header of a request. In a put, an accumulate or a get, a codec's name follows, which is
  /// empty except for a get or a lossy put.
  struct RequestHeader {
    auto fields() { return std::tie(opcode, lock, timeout, meta); }

    Opcode opcode;
    std::int32_t lock = -1;  ///< The peer whose lock the request needs, or -1.
    Duration timeout{};      ///< How long to wait for that lock.
    /// In a get, `base_version` is the version of the reader's copy.
    WindowMessage::Metadata meta;
  };
  struct Request {
    int peer;
    RequestHeader header;
    Buffer payload;
    std::string codec;
    std::function<void(const RpcService::Message&)> on_response;
  };
  using Callback = std::function<void(const std::exception_ptr& error)>;

  void start_next_job();
  void end_job(const std::exception_ptr& error);
  /// Runs a part of the current job, and fails the job if that part throws.
  void run_or_fail_job(const std::function<void()>& work);
  trace::Activity& activity() { return jobs_.front().activity; }

  /// Sends the requests. Once all have a response, calls `done` with the first error, or with null.
  void send_requests(std::vector<Request> requests, Callback done);
  RequestHeader make_header(Opcode opcode, bool locked, WindowMessage::Metadata meta) const;
  void check_not_held(const std::vector<LockId>& ids) const;
  /// Acquires the locks from index `taken` on, in order. After a failure, releases those already
  /// taken.
  void acquire(std::vector<LockId> ids, std::size_t taken, Duration deadline, Callback done);
  void release(const std::vector<LockId>& ids, const std::function<void()>& done);
  /// Executes a peer's request, and returns the response.
  RpcService::Message execute(int peer, const RequestHeader& header, const Buffer& payload,
                              const Codec& codec);

  const Settings settings_;
  WindowMemory memory_;
  RpcService* service_ = nullptr;  // Null once closed.
  std::shared_ptr<Locks> locks_;
  std::set<LockId> held_;  // The locks that this rank holds.
  std::deque<Job> jobs_;
  bool busy_ = true;  // Whether the next job must wait for `resume`.
  std::exception_ptr error_;
};

}  // namespace thinwire::gossip
