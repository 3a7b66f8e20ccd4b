#pragma once

#include <set>

#include "codec/gpu/runtime.h"
#include "core/activity.h"
#include "gossip/locks.h"
#include "gossip/window_memory.h"
#include "transport/rpc_service.h"

namespace thinwire::gossip {

/// One rank's end of a window: it runs that rank's calls, one at a time, and serves its peers'.
/// It is made on the caller's thread, and then lives on the event loop.
class WindowProtocol final : public RpcService::Handler,
                             public std::enable_shared_from_this<WindowProtocol> {
 public:
  struct Settings {
    std::string name;
    std::uint64_t address;
    int rank;
    std::vector<int> sources;
    std::vector<int> destinations;
    Duration timeout;
  };

  struct Job {
    /// One of the methods below, each of which ends the job, now or later.
    std::function<void(WindowProtocol&)> run;
    Promise promise;
    trace::Activity activity;
    std::vector<std::unique_ptr<gpu::Event>> inputs;  ///< It waits for these.
  };

  /// The rank that keeps a lock, and the peer that it is for.
  using LockName = std::pair<int, int>;
  using Delivery = WindowMemory::Delivery;

  WindowProtocol(Settings settings, WindowMemory memory)
      : settings_(std::move(settings)), memory_(std::move(memory)) {}

  const Settings& settings() const { return settings_; }
  WindowMemory& memory() { return memory_; }

  /// Serves the peers from now on. Its own jobs wait for `begin`.
  void open(RpcService& service);
  void begin();
  /// Fails all jobs, now and later, and lets go of their tensors.
  void close(const std::exception_ptr& error);
  void enqueue(Job job);

  void send(const TensorView& t, double self_weight, std::vector<Delivery> deliveries, bool adds,
            bool locked);
  /// Of each delivery, it takes the peer, the weight and the codec.
  void fetch(const std::vector<Delivery>& wanted, bool locked);
  void update(const UpdateOptions& options, bool by_topology);
  void lock(const std::vector<LockName>& names, Duration timeout);
  void unlock(const std::vector<LockName>& names);

  std::size_t largest_body() const override;
  void serve(int peer, RpcService::Message request, RpcService::Answer answer) override;
  void on_departure(int peer) override;
  void on_stop(const std::exception_ptr& error) override;
  bool idle() const override { return jobs_.empty(); }

 private:
  enum class Verb : std::uint32_t { kPut, kAccumulate, kGet, kLock, kUnlock };

  /// The head of a request. That of a get or a lossy put goes on with its codec's name.
  struct Order {
    auto fields() { return std::tie(verb, lock, timeout, tag); }

    Verb verb;
    std::int32_t lock = -1;  ///< The peer whose lock it needs, if any.
    Duration timeout{};      ///< For that lock.
    Parcel::Tag tag;         ///< In a get, `follows` is what the reader has.
  };
  struct Request {
    int peer;
    Order order;
    Buffer body;
    std::string codec;
    std::function<void(const RpcService::Message&)> on_answer;
  };
  using Then = std::function<void(const std::exception_ptr& error)>;

  void advance();
  void end_job(const std::exception_ptr& error);
  /// Runs a part of the current job, which ends if that throws.
  void attempt(const std::function<void()>& work);
  trace::Activity& activity() { return jobs_.front().activity; }

  /// Goes on, with the first error, once all have been answered.
  void ask(std::vector<Request> requests, Then then);
  Order order_for(Verb verb, bool locked, Parcel::Tag tag) const;
  void check_not_held(const std::vector<LockName>& names) const;
  void acquire(std::vector<LockName> names, std::size_t taken, Duration deadline, Then then);
  void release(const std::vector<LockName>& names, const std::function<void()>& then);
  RpcService::Message carry_out(int peer, const Order& order, const Buffer& body,
                                const Codec& codec);

  const Settings settings_;
  WindowMemory memory_;
  RpcService* service_ = nullptr;  // Null once closed.
  std::shared_ptr<Locks> locks_;
  std::set<LockName> held_;
  std::deque<Job> jobs_;
  bool busy_ = true;
  std::exception_ptr error_;
};

}  // namespace thinwire::gossip
