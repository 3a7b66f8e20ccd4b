#pragma once

#include <map>
#include <memory>

#include "transport/channels.h"
#include "transport/pending_calls.h"

namespace thinwire {

/// Requests to ranks that make no call of their own. The event loop hands each to the handler at
/// its address, whole, and carries the answer back. One that fails leaves the group as it was.
/// All calls happen on the event loop.
class RpcService {
 public:
  static constexpr int kRequests = Channels::kFirstWideChannel;
  static constexpr int kAnswers = kRequests + 1;

  struct Message {
    std::vector<std::byte> header;  ///< Small.
    Buffer body;                    ///< From `allocate`.
    int priority = 0;               ///< Of those that wait to leave, higher ones go first.
  };
  /// With an error, the message is empty.
  using Answer = std::function<void(Message, const std::exception_ptr& error)>;

  class Handler {
   public:
    virtual ~Handler() = default;
    /// Of a request or an answer. A larger one is refused before any memory is taken for it.
    virtual std::size_t largest_body() const = 0;
    /// It throws, or else calls `answer` once, now or later.
    virtual void serve(int peer, Message request, Answer answer) = 0;
    /// After the peer's last request.
    virtual void on_departure(int peer) = 0;
    /// The group has ended, and the service may be gone once this returns.
    virtual void on_stop(const std::exception_ptr& error) = 0;
    virtual bool idle() const = 0;
  };

  /// `wake` asks for a call of `pump`.
  RpcService(Channels& channels, const Endpoint& endpoint, std::function<void()> wake);

  EventLoop& loop() const { return loop_; }
  /// For a body. Any thread may ask.
  static Buffer allocate(std::size_t size);
  void wake() const { wake_(); }
  /// A `PeerLostError` if the peer has gone, or else null. With `unless_left`, one that took its
  /// leave does not count.
  std::exception_ptr loss_of(int peer, bool unless_left = false) const;

  void open(std::uint64_t address, std::shared_ptr<Handler> handler);
  /// Drops the handler, and the answers that it was waiting for.
  void close(std::uint64_t address);
  /// Opens what `make` returns, if anything, when a request comes for an address that has no
  /// handler.
  void open_on_demand(std::function<std::shared_ptr<Handler>(std::uint64_t address)> make);

  struct Route {
    std::uint64_t from;  ///< The address of the caller's handler.
    int peer;            ///< It may be this rank.
    std::uint64_t to;
  };
  /// The peer may hold the answer back for `timeout`.
  void call(Route route, const Message& request, Duration timeout, Answer answer);
  /// Counts as progress there, so that the peer goes on waiting for an answer.
  void send_keepalive(int peer);

  /// Moves what can move, and returns whether anything did.
  bool pump();
  /// Gives up on peers that have left a call unanswered for `timeout`, counting from
  /// `last_progress` at the earliest. Failing only the call would not do, as it might yet be
  /// carried out.
  void expire(Duration last_progress, Duration timeout);
  bool idle() const;
  bool in_use() const { return !handlers_.empty() || !idle(); }
  void stop(const std::exception_ptr& error);

 private:
  struct Preamble {
    std::uint64_t call;
    std::uint64_t address;
    std::uint64_t body_size;
    std::uint64_t failed;  // Then the head is the error.
  };
  struct Arriving {
    Preamble preamble;
    Message message;
    std::size_t received = 0;
    bool refused = false;
  };
  // One lane, to and from one peer.
  struct PeerQueue {
    std::deque<Buffer> outgoing;  // The frames of one message.
    std::multimap<int, std::deque<Buffer>, std::greater<>> waiting;
    std::optional<Arriving> arriving;
  };
  using Call = PendingCalls<Answer>::Call;

  void queue(int peer, int lane, Preamble preamble, const Message& message);
  bool send(int peer, int lane);
  bool receive(int peer, int lane);
  Arriving begin(const Buffer& frame, int peer, int lane);
  void serve(int peer, Arriving request);
  void conclude(int peer, Arriving answer);
  void on_peer_closed(int peer);
  PeerQueue& line(int peer, int lane) { return queues_[2 * peer + lane - kRequests]; }

  Channels& channels_;
  EventLoop& loop_;
  const int rank_;
  const int size_;
  const std::size_t frame_bytes_;
  std::function<void()> wake_;

  std::map<std::uint64_t, std::shared_ptr<Handler>> handlers_;
  std::function<std::shared_ptr<Handler>(std::uint64_t)> make_handler_;
  std::vector<PeerQueue> queues_;  // Empty until a handler opens.
  std::vector<bool> closed_peers_;
  PendingCalls<Answer> calls_;
  std::exception_ptr error_;
};

}  // namespace thinwire
