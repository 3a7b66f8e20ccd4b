// Implements `offload`: a transport that sends large payloads through a `Carrier`.
//
// In place of each such frame, a small announcement goes through the inner transport. The receiver
// asks its carrier for the payload, and holds back later frames until the payload has arrived, so
// frames stay in order.

#include <utility>

#include "core/bytes.h"
#include "thinwire/transport/carrier.h"
#include "transport/send_counter.h"

namespace thinwire {
namespace {

using namespace std::chrono_literals;

// Set in an announcement, beside the frame's own tag.
constexpr std::uint32_t kAnnouncementBit = 1U << 31;
constexpr std::uint32_t kCarrierReadyTag = ~0U;  // The sender's carrier can receive payloads.
// How long to wait for the payloads that a peer sent before its connection closed. If the peer was
// killed, they never arrive.
constexpr Duration kDrainTimeout = 2s;

struct Announcement {
  std::uint64_t size;
  std::uint64_t ticket;
};

// For a rank that has no carrier. It declines every payload.
class NoCarrier final : public Carrier {
  void start(EventLoop& /*loop*/, Listener& /*listener*/) override {}
  bool hears(int /*peer*/) const override { return false; }
  std::optional<std::uint64_t> send(int /*peer*/, const Buffer& /*body*/) override { return {}; }
  void receive(int /*peer*/, std::size_t /*size*/, std::uint64_t /*ticket*/) override {}
};

class OffloadTransport final : public Transport, Transport::Receiver, Carrier::Listener {
 public:
  OffloadTransport(Endpoint& endpoint, std::unique_ptr<Carrier> carrier)
      : loop_(*endpoint.loop),
        rank_(endpoint.rank),
        peers_(endpoint.size),
        inner_(std::move(endpoint.transport)),
        carrier_(std::move(carrier)) {}

  BufferPool pool() const override { return carrier_->pool(); }

  void start(Transport::Receiver& receiver, const BufferPool& /*pool*/) override {
    receiver_ = &receiver;
    carrier_->start(loop_, *this);
    inner_->start(*this, pool_);
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_ && carrier_->hears(peer))
        inner_->send(peer, {kCarrierReadyTag, pool_.allocate(0)});
    }
  }

  void send(int peer, Frame frame) override {
    Peer& to = peers_[peer];
    const bool on_device = frame.body.on_device();  // Only the carrier can send device memory.
    if (!to.open || (on_device && to.close_reason)) return;
    const bool use_carrier = (to.carrier_ready || on_device) && !to.close_reason &&
                             frame.body.size() >= kSmallestCarried;
    if (const auto ticket = use_carrier ? carrier_->send(peer, frame.body) : std::nullopt) {
      const Announcement announcement{frame.body.size(), *ticket};
      inner_->send(peer, {frame.tag | kAnnouncementBit,
                          pool_.copy(std::as_bytes(std::span(&announcement, 1)))});
      ++to.sends_started;
    } else {
      inner_->send(peer, frame);
    }
    to.counter.queue(frame, inner_->counters(peer), to.sends_started);
  }

  void flush() override { inner_->flush(); }

  void disconnect(int peer) override {
    peers_[peer].open = false;
    peers_[peer].arrivals.clear();
    peers_[peer].payloads.clear();
    inner_->disconnect(peer);
  }

  Counters counters(int peer) override {
    Peer& state = peers_[peer];
    return state.counter.counters(inner_->counters(peer), state.whole_frame_bytes,
                                  state.sends_completed);
  }

 private:
  struct Peer {
    bool open = true;
    bool carrier_ready = false;  // Whether the peer has sent `kCarrierReadyTag`.
    SendCounter counter;
    // Bytes received in whole frames from the inner transport.
    std::uint64_t whole_frame_bytes = 0;
    std::uint64_t sends_started = 0;
    std::uint64_t sends_completed = 0;
    std::deque<Frame> arrivals;  // Each announcement here waits for the next of `payloads`.
    std::deque<Buffer> payloads;
    std::optional<std::string> close_reason;  // Set while the last frames await delivery.
  };

  void on_frame(int peer, Frame frame) override {
    Peer& from = peers_[peer];
    from.whole_frame_bytes += SendCounter::size_of(frame);
    if (frame.tag == kCarrierReadyTag) {
      from.carrier_ready = true;
      return;
    }
    if ((frame.tag & kAnnouncementBit) != 0) {
      const auto announcement = frame.body.size() == sizeof(Announcement)
                                    ? load<Announcement>(frame.body.data())
                                    : Announcement();
      if (announcement.size < kSmallestCarried || announcement.size > Frame::kMaxSize ||
          !carrier_->hears(peer)) {
        return on_broken(peer, "it announced a frame that makes no sense");
      }
      carrier_->receive(peer, announcement.size, announcement.ticket);
    }
    if (from.open) from.arrivals.push_back(std::move(frame));
    deliver(peer);
  }

  void on_activity() override { receiver_->on_activity(); }

  void on_closed(int peer, const std::string& why) override {
    peers_[peer].close_reason = why;
    deliver(peer);
    if (!peers_[peer].open) return;
    loop_.post_after(kDrainTimeout, [this, alive = std::weak_ptr(alive_), peer, why] {
      if (!alive.expired()) close(peer, why);
    });
  }

  void on_sent(int peer) override { ++peers_[peer].sends_completed; }

  void on_received(int peer, Buffer body) override {
    if (peers_[peer].open) peers_[peer].payloads.push_back(std::move(body));
  }

  // The receiver is told later, because this call may come from inside the receiver's own `send`.
  void on_broken(int peer, const std::string& why) override {
    inner_->disconnect(peer);
    loop_.post([this, alive = std::weak_ptr(alive_), peer, why] {
      if (!alive.expired()) close(peer, why);
    });
  }

  void on_progress(int peer) override {
    deliver(peer);
    receiver_->on_activity();
  }

  // Passes frames to the receiver in order, up to the first whose payload has not arrived.
  void deliver(int peer) {
    Peer& from = peers_[peer];
    while (!from.arrivals.empty()) {
      Frame frame = from.arrivals.front();
      if ((frame.tag & kAnnouncementBit) != 0) {
        if (from.payloads.empty()) return;
        frame = {frame.tag & ~kAnnouncementBit, std::move(from.payloads.front())};
        from.payloads.pop_front();
      }
      from.arrivals.pop_front();
      from.counter.deliver(frame);
      receiver_->on_frame(peer, std::move(frame));
    }
    if (from.close_reason) close(peer, *from.close_reason);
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
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();  // Lets posted tasks detect destruction.
  std::unique_ptr<Transport> inner_;
  std::unique_ptr<Carrier> carrier_;
};

}  // namespace

void offload(Endpoint& endpoint, std::unique_ptr<Carrier> carrier) {
  if (!carrier) carrier = std::make_unique<NoCarrier>();
  endpoint.transport = std::make_unique<OffloadTransport>(endpoint, std::move(carrier));
}

}  // namespace thinwire
