#include "thinwire/transport/simulated_internet.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "core/random.h"
#include "core/text.h"
#include "transport/simulated_network.h"

namespace thinwire {

// All hosts and connections, shared by the `SimulatedInternet` and by each host's `Network`.
struct SimulatedInternet::State : SimulatedNetwork {
  static constexpr std::size_t kSegmentBytes = std::size_t{32} << 10;
  static constexpr Duration kRetransmitDelay = std::chrono::milliseconds(200);

  struct Host {
    HostModel model;
    Transport::Receiver* receiver = nullptr;
    int side = 0;
    bool dead = false;
    LinkQueue uplink;
    LinkQueue downlink;
  };

  // One end of a connection. Ends 2n and 2n + 1 belong together, and the even end is the dialler.
  // An end's index is the connection id that its host sees.
  struct End {
    Host* host = nullptr;
    Transport::Counters counters;
    std::deque<Frame> frames;  // Frames that this end has sent, and that have not yet arrived.
    std::uint64_t acknowledged = 0;  // Bytes sent that no longer count against the window.
    std::uint64_t delivered = 0;     // Bytes sent that the other end has received as whole frames.
    std::size_t blocked_bytes = 0;   // Bytes that a partition has blocked, to be retransmitted.
    bool open = true;
    bool connected = false;
  };

  State(EventLoop& loop, std::uint64_t seed) : SimulatedNetwork(loop), seed(seed) {}

  Duration latency(int end) const {
    return ends[end].host->model.latency + ends[end ^ 1].host->model.latency;
  }
  bool reachable(int end) const { return ends[end].host->side == ends[end ^ 1].host->side; }

  // Queues `size` bytes on `link`, and returns the delay until they have been sent.
  Duration occupy(LinkQueue& link, const Host& host, std::size_t size) const {
    const Duration now = loop.now();
    return link.send(size, host.model.bytes_per_second, now) - now;
  }

  int dial(Host& from, const std::string& address) {
    const int end = static_cast<int>(ends.size());
    const auto to = hosts.find(address);
    ends.push_back({&from});
    ends.push_back({to == hosts.end() ? &unknown_host : &to->second});
    connect(end, std::chrono::seconds(1));
    return end;
  }

  // Connecting takes one round trip for TCP and one for TLS. Like TCP, it retries with exponential
  // backoff.
  void connect(int end, Duration backoff) {
    after(4 * latency(end), [=, this] {
      const Host& target = *ends[end ^ 1].host;
      if (!ends[end].open || target.model.behind_nat) return;
      if (!reachable(end)) return after(backoff, [=, this] { connect(end, 2 * backoff); });
      if (target.dead || target.receiver == nullptr) return report_closed(end, "it refused");
      ends[end].connected = ends[end ^ 1].connected = true;
      transmit(end);
    });
  }

  void transmit(int from) {
    End& end = ends[from];
    Transport::Counters& bytes = end.counters;
    while (end.open && end.connected && !end.host->dead && bytes.sent < bytes.queued &&
           bytes.sent - end.acknowledged < kWindow) {
      const std::size_t size = std::min(kSegmentBytes, bytes.queued - bytes.sent);
      bytes.sent += size;
      send_segment(from, size, [=, this] { arrive(from, size); });
    }
  }

  // Runs `arrival` once `size` bytes have crossed the sender's uplink and the receiver's downlink.
  template <class Event>
  void send_segment(int from, std::size_t size, Event arrival) {
    Host& source = *ends[from].host;
    Host& target = *ends[from ^ 1].host;
    after(occupy(source.uplink, source, size) + latency(from),
          [=, this, &target] { after(occupy(target.downlink, target, size), arrival); });
  }

  void arrive(int from, std::size_t size) {
    End& source = ends[from];
    End& target = ends[from ^ 1];
    if (!target.open || target.host->dead) return;
    if (!reachable(from)) {
      if (source.blocked_bytes == 0 && source.open)
        after(kRetransmitDelay,
              [=, this] { arrive(from, std::exchange(ends[from].blocked_bytes, 0)); });
      source.blocked_bytes += size;
      return;
    }
    target.counters.heard = target.counters.received += size;
    after(latency(from), [=, this] {
      ends[from].acknowledged += size;
      transmit(from);
    });
    while (target.open && !source.frames.empty()) {
      const std::size_t length = Frame::kOverhead + source.frames.front().body.size();
      if (source.delivered + length > target.counters.received) break;
      source.delivered += length;
      Frame frame = std::move(source.frames.front());
      source.frames.pop_front();
      target.host->receiver->on_frame(from ^ 1, std::move(frame));
    }
  }

  void close(int end) {
    if (!std::exchange(ends[end].open, false)) return;
    ends[end ^ 1].frames.clear();
    if (ends[end].connected) send_segment(end, 0, [=, this] { deliver_close(end ^ 1); });
  }

  // Tells `end` that the other end has closed, as soon as no partition separates them.
  void deliver_close(int end) {
    if (!ends[end].open || ends[end].host->dead) return;
    if (!reachable(end)) return after(kRetransmitDelay, [=, this] { deliver_close(end); });
    report_closed(end, "its connection closed");
  }

  void report_closed(int end, const std::string& why) {
    ends[end].open = false;
    if (!ends[end].host->dead) ends[end].host->receiver->on_closed(end, why);
  }

  void kill(Host& host) {
    host.dead = true;
    for (int end = 0; end < std::ssize(ends); ++end) {
      if (ends[end].host == &host) close(end);
    }
  }

  const std::uint64_t seed;
  std::map<std::string, Host> hosts;
  Host unknown_host{.dead = true};  // Stands for every unknown address.
  std::deque<End> ends;
};

class SimulatedInternet::HostNetwork final : public Network {
 public:
  HostNetwork(std::shared_ptr<State> state, State::Host& host)
      : state_(std::move(state)), host_(host) {}
  ~HostNetwork() override { state_->kill(host_); }

  void start(Receiver& receiver, const BufferPool& /*pool*/) override {
    host_.receiver = &receiver;
  }
  int dial(const std::string& address) override {
    const int end = state_->dial(host_, address);
    state_->ends[end].open = !host_.dead;
    return end;
  }
  void send(int end, Frame frame) override {
    state_->ends[end].counters.queued += Frame::kOverhead + frame.body.size();
    if (state_->ends[end ^ 1].open) state_->ends[end].frames.push_back(std::move(frame));
    unflushed_.push_back(end);
  }
  void flush() override {
    for (const int end : std::exchange(unflushed_, {})) state_->transmit(end);
  }
  void disconnect(int end) override { state_->close(end); }
  Counters counters(int end) override { return state_->ends[end].counters; }

 private:
  std::shared_ptr<State> state_;
  State::Host& host_;
  std::vector<int> unflushed_;
};

SimulatedInternet::SimulatedInternet(std::shared_ptr<EventLoop> loop, std::uint64_t seed)
    : loop_(std::move(loop)), state_(std::make_shared<State>(*loop_, seed)) {}

Uplink SimulatedInternet::add_host(const HostModel& model) {
  const std::size_t number = state_->hosts.size();
  const std::string address = cat("host", number, ":1");
  State::Host& host = state_->hosts[address] = {model};
  return {loop_, std::make_unique<HostNetwork>(state_, host), address,
          random_word(state_->seed, number)};
}

void SimulatedInternet::kill(const std::string& address) {
  state_->kill(state_->hosts.at(address));
}

void SimulatedInternet::move(const std::string& address, int side) {
  state_->hosts.at(address).side = side;
}

}  // namespace thinwire
