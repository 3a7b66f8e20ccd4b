#pragma once

#include <set>

#include "forwarding.h"

namespace thinwire::test {

/// Shows a watcher each frame that leaves one peer or reaches it. The watcher may change the frame,
/// or break things at just that point.
class Tap final : public Forwarding, Transport::Receiver {
 public:
  struct Passage {
    Tap& tap;
    int peer;
    Frame& frame;
    bool leaving;
  };
  using Watcher = std::function<void(const Passage&)>;

  /// `watcher` may be empty, and may be replaced at any time.
  Tap(std::unique_ptr<Transport> inner, int owner, EventLoop& loop,
      std::shared_ptr<const Watcher> watcher)
      : Forwarding(std::move(inner)), owner_(owner), loop_(loop), watcher_(std::move(watcher)) {}

  int owner() const { return owner_; }
  /// From this frame on, none passes either way.
  void mute() { mute_ = true; }
  /// The connection breaks, with this frame, and both ends find out.
  void cut(int peer) {
    cut_.insert(peer);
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
    if (passes({*this, peer, frame, true})) inner_->send(peer, std::move(frame));
  }
  void disconnect(int peer) override {
    closed_.insert(peer);
    inner_->disconnect(peer);
  }

 private:
  void on_frame(int peer, Frame frame) override {
    if (passes({*this, peer, frame, false})) receiver_->on_frame(peer, std::move(frame));
  }
  void on_activity() override { receiver_->on_activity(); }
  void on_closed(int peer, const std::string& why) override {
    closed_.insert(peer);
    receiver_->on_closed(peer, why);
  }

  bool passes(const Passage& passage) {
    const auto open = [&] { return !mute_ && !cut_.contains(passage.peer); };
    if (*watcher_ && open()) (*watcher_)(passage);
    return open();
  }

  int owner_;
  EventLoop& loop_;
  std::shared_ptr<const Watcher> watcher_;
  Transport::Receiver* receiver_ = nullptr;
  bool mute_ = false;
  std::set<int> cut_;
  std::set<int> closed_;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

}  // namespace thinwire::test
