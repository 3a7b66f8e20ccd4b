#pragma once

#include <deque>
#include <memory>

#include "collective/operation.h"
#include "collective/silence.h"
#include "thinwire/core/error.h"
#include "transport/rpc_service.h"

namespace thinwire {

/// Runs one rank's operations over its channels: a state machine that lives on the event loop.
///
/// Each pass gives every stage one turn if its messages are there and its windows have room, and
/// then lets the loop move bytes. That is all it takes for encoding, the wire and decoding to
/// overlap, within an operation and across several. A queue serves operations strictly in order, so
/// messages need no tags, and the oldest operation never waits for a younger one. Sends to each
/// peer, and receipts from it, form tracks of their own beside that of the collectives.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(Endpoint& endpoint, const GroupOptions& options);

  void start();
  void submit(std::unique_ptr<Operation> operation, const Promise& promise);
  /// Leaves once the submitted operations have ended: by themselves if told to `drain`, or else
  /// now.
  void close(bool drain);
  void retire();
  void abort(const std::string& why);

  /// Done once every connection has closed. Any thread may ask.
  Future gone() const { return gone_.future(); }
  GroupStats stats() const;
  RpcService& service() { return service_; }

 private:
  struct Running {
    std::unique_ptr<Operation> operation;
    Promise promise;
    bool begun = false;
    /// For each peer, the count of bytes sent at which its last message so far will have left.
    std::vector<std::uint64_t> sent_through;
  };

  void add_agreement(Operation& operation);
  void pump();
  bool take_turns();
  bool can_begin(std::size_t index) const;
  bool has_room(const Leg& leg) const;
  /// Both return whether they did anything.
  bool take_turn(Operation& operation, Stage& stage);
  bool send_ready(Running& running, Stage& stage);
  void check_peers(const Operation& operation) const;
  bool needs(const Operation& operation, int peer) const;
  bool has_sent(const Running& running) const;
  bool has_ended(const Running& running) const;
  /// Returns whether there were any.
  bool retire_ended();
  void commit(std::unique_ptr<Operation> operation);

  /// Ends every operation, now and later, with `error`, and leaves.
  void fail(const std::exception_ptr& error);
  void leave(const std::exception_ptr& reason);
  void watch_progress();
  std::vector<int> awaited_ranks(const Operation& operation) const;
  void heartbeat();
  SilenceMonitor::Need need_of(int peer) const;
  /// Runs a task later, unless the scheduler is gone by then.
  void after(Duration delay, EventLoop::Task task);
  /// Calls `pump` later, unless `scheduled` says that such a call is already due.
  void pump_after(Duration delay, bool& scheduled);
  void hang_up();

  EventLoop& loop_;
  const int rank_;
  const int size_;
  const std::size_t max_pending_;
  const Duration timeout_;
  const Duration call_timeout_;  // Longer, so that a server's own timeout is heard first.
  std::vector<int> others_;
  std::function<void()> on_failure_;
  Channels channels_;
  RpcService service_;
  SilenceMonitor silence_;

  std::deque<Running> running_;
  std::vector<std::unique_ptr<Operation>> uncommitted_;  // They have ended, and are `continued`.
  std::uint64_t completed_ = 0;
  std::uint64_t collectives_completed_ = 0;
  std::vector<Buffer> messages_;
  bool resuming_ = false;
  bool awaits_device_ = false;
  bool polling_ = false;

  std::uint64_t odometer_ = 0;
  Duration last_progress_{};
  Duration last_traffic_{};

  std::exception_ptr error_;
  bool retired_ = false;
  bool closing_ = false;
  bool left_ = false;
  Promise gone_;
};

/// Names both sides, and the first line in which their descriptions differ.
MismatchError disagreement(int rank, std::string_view ours, int peer, std::string_view theirs);

}  // namespace thinwire
