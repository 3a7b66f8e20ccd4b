#include <utility>

#include "core/bytes.h"
#include "thinwire/transport/carrier.h"
#include "transport/send_counter.h"

namespace thinwire {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kAnnounced = 1U << 31;  // With the tag of the frame that it stands for.
constexpr std::uint32_t kHearing = ~0U;         // The sender's carrier can take bodies.
// For the bodies that a peer sent before its connection closed. If it was killed they never come.
constexpr Duration kLastBodies = 2s;

struct Announcement {
  std::uint64_t size;
  std::uint64_t ticket;
};

class NoCarrier final : public Carrier {
  void start(EventLoop& /*loop*/, Listener& /*listener*/) override {}
  bool hears(int /*peer*/) const override { return false; }
  std::optional<std::uint64_t> send(int /*peer*/, const Buffer& /*body*/) override { return {}; }
  void receive(int /*peer*/, std::size_t /*size*/, std::uint64_t /*ticket*/) override {}
};

class Offload final : public Transport, Transport::Receiver, Carrier::Listener {
 public:
  Offload(Endpoint& endpoint, std::unique_ptr<Carrier> carrier)
      : loop_(*endpoint.loop),
        rank_(endpoint.rank),
        peers_(endpoint.size),
        below_(std::move(endpoint.transport)),
        carrier_(std::move(carrier)) {}

  BufferPool pool() const override { return carrier_->pool(); }

  void start(Transport::Receiver& receiver, const BufferPool& /*pool*/) override {
    receiver_ = &receiver;
    carrier_->start(loop_, *this);
    below_->start(*this, pool_);
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_ && carrier_->hears(peer)) below_->send(peer, {kHearing, pool_.allocate(0)});
    }
  }

  void send(int peer, Frame frame) override {
    Peer& to = peers_[peer];
    const bool on_device = frame.body.on_device();  // It has no other way.
    if (!to.open || (on_device && to.closed)) return;
    const bool wanted =
        (to.hearing || on_device) && !to.closed && frame.body.size() >= kSmallestCarried;
    if (const auto ticket = wanted ? carrier_->send(peer, frame.body) : std::nullopt) {
      const Announcement news{frame.body.size(), *ticket};
      below_->send(peer, {frame.tag | kAnnounced, pool_.copy(std::as_bytes(std::span(&news, 1)))});
      ++to.sends_begun;
    } else {
      below_->send(peer, frame);
    }
    to.ledger.queue(frame, below_->counters(peer), to.sends_begun);
  }

  void flush() override { below_->flush(); }

  void disconnect(int peer) override {
    peers_[peer].open = false;
    peers_[peer].arrivals.clear();
    peers_[peer].bodies.clear();
    below_->disconnect(peer);
  }

  Counters counters(int peer) override {
    Peer& state = peers_[peer];
    return state.ledger.counters(below_->counters(peer), state.taken, state.sends_ended);
  }

 private:
  struct Peer {
    bool open = true;
    bool hearing = false;
    SendCounter ledger;
    std::uint64_t taken = 0;
    std::uint64_t sends_begun = 0;
    std::uint64_t sends_ended = 0;
    std::deque<Frame> arrivals;  // Each announcement waits for the next of the bodies.
    std::deque<Buffer> bodies;
    std::optional<std::string> closed;  // Why, while its last frames are still to be delivered.
  };

  void on_frame(int peer, Frame frame) override {
    Peer& from = peers_[peer];
    from.taken += SendCounter::size_of(frame);
    if (frame.tag == kHearing) {
      from.hearing = true;
      return;
    }
    if ((frame.tag & kAnnounced) != 0) {
      const auto news = frame.body.size() == sizeof(Announcement)
                            ? load<Announcement>(frame.body.data())
                            : Announcement();
      if (news.size < kSmallestCarried || news.size > Frame::kMaxSize || !carrier_->hears(peer)) {
        return on_broken(peer, "it announced a frame that makes no sense");
      }
      carrier_->receive(peer, news.size, news.ticket);
    }
    if (from.open) from.arrivals.push_back(std::move(frame));
    deliver(peer);
  }

  void on_activity() override { receiver_->on_activity(); }

  void on_closed(int peer, const std::string& why) override {
    peers_[peer].closed = why;
    deliver(peer);
    if (!peers_[peer].open) return;
    loop_.post_after(kLastBodies, [this, alive = std::weak_ptr(alive_), peer, why] {
      if (!alive.expired()) close(peer, why);
    });
  }

  void on_sent(int peer) override { ++peers_[peer].sends_ended; }

  void on_received(int peer, Buffer body) override {
    if (peers_[peer].open) peers_[peer].bodies.push_back(std::move(body));
  }

  // The receiver is told later, as this may be inside a call of its own.
  void on_broken(int peer, const std::string& why) override {
    below_->disconnect(peer);
    loop_.post([this, alive = std::weak_ptr(alive_), peer, why] {
      if (!alive.expired()) close(peer, why);
    });
  }

  void on_progress(int peer) override {
    deliver(peer);
    receiver_->on_activity();
  }

  void deliver(int peer) {
    Peer& from = peers_[peer];
    while (!from.arrivals.empty()) {
      Frame frame = from.arrivals.front();
      if ((frame.tag & kAnnounced) != 0) {
        if (from.bodies.empty()) return;
        frame = {frame.tag & ~kAnnounced, std::move(from.bodies.front())};
        from.bodies.pop_front();
      }
      from.arrivals.pop_front();
      from.ledger.deliver(frame);
      receiver_->on_frame(peer, std::move(frame));
    }
    if (from.closed) close(peer, *from.closed);
  }

  void close(int peer, const std::string& why) {
    if (!peers_[peer].open) return;
    disconnect(peer);
    receiver_->on_closed(peer, why);
  }

  EventLoop& loop_;
  int rank_;
  BufferPool pool_;
  std::vector<Peer> peers_;
  Transport::Receiver* receiver_ = nullptr;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
  std::unique_ptr<Transport> below_;
  std::unique_ptr<Carrier> carrier_;
};

}  // namespace

void offload(Endpoint& endpoint, std::unique_ptr<Carrier> carrier) {
  if (!carrier) carrier = std::make_unique<NoCarrier>();
  endpoint.transport = std::make_unique<Offload>(endpoint, std::move(carrier));
}

}  // namespace thinwire
