#pragma once

#include "core/activity.h"
#include "store/wire.h"

namespace thinwire::kv {

/// The requests of one call, which ends once all have been answered.
struct Errand {
  Promise promise;
  trace::Activity activity;
  /// Its requests wait until the calls before it have ended, and later calls wait for it.
  bool after_earlier = false;
  bool minds_losses = true;  ///< Whether a server that has gone is an error.
  /// Called on the event loop, if nothing has failed. It may throw.
  std::function<void()> finish;
};

struct Request {
  int server;
  Message message;
  /// Called on the event loop. It may throw.
  std::function<void(const Message&)> on_answer;
};

/// A worker's end of a store, on the event loop. The caller hands it requests as it makes them, so
/// that encoding and the wire overlap.
class Client final : public RpcService::Handler {
 public:
  using Number = std::uint64_t;

  Client(std::uint64_t address, std::uint64_t servers) : address_(address), servers_(servers) {}

  void attach(RpcService& service) { service_ = &service; }
  /// Until now, requests were held back.
  void begin();
  void detach(const std::exception_ptr& error);
  void expect_bodies_of(std::size_t size) { largest_body_ = std::max(largest_body_, size); }

  void open(Number number, Errand errand);
  void send(Number number, Request request);
  /// It has no more requests. With an error, the caller has failed to make the rest.
  void seal(Number number, const std::exception_ptr& error);

  /// Tells the servers that this worker is at work, so that none gives up waiting for it. It does
  /// so at most once in `interval`.
  void report_progress(const std::vector<int>& servers, Duration interval);

  std::size_t largest_body() const override { return largest_body_; }
  void serve(int peer, Message request, RpcService::Answer answer) override;
  void on_departure(int /*peer*/) override {}
  void on_stop(const std::exception_ptr& error) override;
  bool idle() const override { return running_.empty(); }

 private:
  struct Running {
    Errand errand;
    std::vector<Request> held;
    std::size_t unanswered = 0;
    bool sealed = false;
    bool started = false;
    std::exception_ptr error;
  };

  void start_what_may();
  void dispatch(Number number, Running& running, Request request);
  void end_if_done(Number number);

  const std::uint64_t address_;
  const std::uint64_t servers_;  // Their address.
  RpcService* service_ = nullptr;
  bool begun_ = false;
  std::size_t largest_body_ = Frame::kMaxSize;
  std::map<Number, Running> running_;
  Number unstarted_ = 0;  // All before it have started.
  Duration last_report_{};
  std::exception_ptr error_;
};

}  // namespace thinwire::kv
