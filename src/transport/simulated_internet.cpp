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

struct SimulatedInternet::World : SimulatedNetwork {
  static constexpr std::size_t kSegment = std::size_t{32} << 10;
  static constexpr Duration kResend = std::chrono::milliseconds(200);

  struct Host {
    HostModel model;
    Transport::Receiver* receiver = nullptr;
    int side = 0;
    bool dead = false;
    LinkQueue uplink;
    LinkQueue downlink;
  };

  // Ends 2n and 2n + 1 make a connection, and the first has dialled.
  struct End {
    Host* host = nullptr;
    Transport::Counters counters;
    std::deque<Frame> frames;  // Sent by this end, until they have arrived.
    std::uint64_t acknowledged = 0;
    std::uint64_t delivered = 0;
    std::size_t stranded = 0;  // Bytes that have met a partition.
    bool open = true;
    bool connected = false;
  };

  World(EventLoop& loop, std::uint64_t seed) : SimulatedNetwork(loop), seed(seed) {}

  Duration latency(int end) const {
    return ends[end].host->model.latency + ends[end ^ 1].host->model.latency;
  }
  bool reachable(int end) const { return ends[end].host->side == ends[end ^ 1].host->side; }

  // Returns how long it is until the bytes have passed.
  Duration occupy(LinkQueue& link, const Host& host, std::size_t size) const {
    const Duration now = loop.now();
    return link.send(size, host.model.bytes_per_second, now) - now;
  }

  int dial(Host& from, const std::string& address) {
    const int end = static_cast<int>(ends.size());
    const auto to = hosts.find(address);
    ends.push_back({&from});
    ends.push_back({to == hosts.end() ? &nowhere : &to->second});
    connect(end, std::chrono::seconds(1));
    return end;
  }

  // A round trip for TCP, and one for TLS. Like TCP, it tries again ever less often.
  void connect(int end, Duration pause) {
    after(4 * latency(end), [=, this] {
      const Host& target = *ends[end ^ 1].host;
      if (!ends[end].open || target.model.behind_nat) return;
      if (!reachable(end)) return after(pause, [=, this] { connect(end, 2 * pause); });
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
      const std::size_t size = std::min(kSegment, bytes.queued - bytes.sent);
      bytes.sent += size;
      travel(from, size, [=, this] { arrive(from, size); });
    }
  }

  template <class Event>
  void travel(int from, std::size_t size, Event arrival) {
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
      if (source.stranded == 0 && source.open)
        after(kResend, [=, this] { arrive(from, std::exchange(ends[from].stranded, 0)); });
      source.stranded += size;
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
    if (ends[end].connected) travel(end, 0, [=, this] { notify(end ^ 1); });
  }

  void notify(int end) {
    if (!ends[end].open || ends[end].host->dead) return;
    if (!reachable(end)) return after(kResend, [=, this] { notify(end); });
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
  Host nowhere{.dead = true};
  std::deque<End> ends;
};

class SimulatedInternet::Port final : public Network {
 public:
  Port(std::shared_ptr<World> world, World::Host& host) : world_(std::move(world)), host_(host) {}
  ~Port() override { world_->kill(host_); }

  void start(Receiver& receiver, const BufferPool& /*pool*/) override {
    host_.receiver = &receiver;
  }
  int dial(const std::string& address) override {
    const int end = world_->dial(host_, address);
    world_->ends[end].open = !host_.dead;
    return end;
  }
  void send(int end, Frame frame) override {
    world_->ends[end].counters.queued += Frame::kOverhead + frame.body.size();
    if (world_->ends[end ^ 1].open) world_->ends[end].frames.push_back(std::move(frame));
    unflushed_.push_back(end);
  }
  void flush() override {
    for (const int end : std::exchange(unflushed_, {})) world_->transmit(end);
  }
  void disconnect(int end) override { world_->close(end); }
  Counters counters(int end) override { return world_->ends[end].counters; }

 private:
  std::shared_ptr<World> world_;
  World::Host& host_;
  std::vector<int> unflushed_;
};

SimulatedInternet::SimulatedInternet(std::shared_ptr<EventLoop> loop, std::uint64_t seed)
    : loop_(std::move(loop)), world_(std::make_shared<World>(*loop_, seed)) {}

Uplink SimulatedInternet::add_host(const HostModel& model) {
  const std::size_t number = world_->hosts.size();
  const std::string address = cat("host", number, ":1");
  World::Host& host = world_->hosts[address] = {model};
  return {loop_, std::make_unique<Port>(world_, host), address, random_word(world_->seed, number)};
}

void SimulatedInternet::kill(const std::string& address) {
  world_->kill(world_->hosts.at(address));
}

void SimulatedInternet::move(const std::string& address, int side) {
  world_->hosts.at(address).side = side;
}

}  // namespace thinwire
