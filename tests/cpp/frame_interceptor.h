#pragma once

// A test transport that lets a hook observe, alter or drop frames.

#include <set>

#include "forwarding.h"

namespace thinwire::test {

/// Calls a hook with each frame that one peer, the owner, sends or receives. The hook may change
/// the frame, or inject a fault at that point.
class FrameInterceptor final : public Forwarding, Transport::Receiver {
 public:
  /// One intercepted frame, on its way to or from `peer`.
  struct Event {
    FrameInterceptor& interceptor;
    int peer;
    Frame& frame;
    bool outgoing;
  };
  using Hook = std::function<void(const Event&)>;

  /// `frame_hook` may be empty, and may be replaced at any time.
  FrameInterceptor(std::unique_ptr<Transport> inner, int owner, EventLoop& loop,
                   std::shared_ptr<const Hook> frame_hook)
      : Forwarding(std::move(inner)),
        owner_(owner),
        loop_(loop),
        frame_hook_(std::move(frame_hook)) {}

  int owner() const { return owner_; }
  /// Discards the current frame and all later frames, in both directions.
  void mute() { muted_ = true; }
  /// Breaks the connection to `peer`, which loses the current frame. Both ends are notified.
  void drop_connection(int peer) {
    dropped_.insert(peer);
    loop_.post([this, peer, alive = std::weak_ptr(alive_)] {
      if (alive.expired() || closed_.contains(peer)) return;
      inner_->disconnect(peer);
      on_closed(peer, "its connection broke");
    });
  }

  void start(Transport::Receiver& receiver, const BufferPool& pool) override {
    receiver_ = &receiver;
    inner_->start(*this, pool);
  }
  void send(int peer, Frame frame) override {
    if (intercept({*this, peer, frame, true})) inner_->send(peer, std::move(frame));
  }
  void disconnect(int peer) override {
    closed_.insert(peer);
    inner_->disconnect(peer);
  }

 private:
  void on_frame(int peer, Frame frame) override {
    if (intercept({*this, peer, frame, false})) receiver_->on_frame(peer, std::move(frame));
  }
  void on_activity() override { receiver_->on_activity(); }
  void on_closed(int peer, const std::string& why) override {
    closed_.insert(peer);
    receiver_->on_closed(peer, why);
  }

  // Calls the hook, and returns whether the frame should be forwarded.
  bool intercept(const Event& event) {
    const auto is_open = [&] { return !muted_ && !dropped_.contains(event.peer); };
    if (*frame_hook_ && is_open()) (*frame_hook_)(event);
    return is_open();
  }

  int owner_;
  EventLoop& loop_;
  std::shared_ptr<const Hook> frame_hook_;
  Transport::Receiver* receiver_ = nullptr;
  bool muted_ = false;
  std::set<int> dropped_;
  std::set<int> closed_;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

}  // namespace thinwire::test
