#include "thinwire/transport/memory.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "core/random.h"
#include "core/require.h"
#include "core/text.h"
#include "transport/simulated_network.h"

namespace thinwire {

struct MemoryNetwork::Wires : SimulatedNetwork {
  // The tag that stands for the end of a connection.
  static constexpr std::uint32_t kEnd = ~1U;

  // One rank's end of its connection to one peer.
  struct End {
    Transport::Counters counters;
    LinkQueue link;
    Duration last_arrival{};
    bool open = true;
  };

  struct Node {
    std::vector<End> ends;
    Transport::Receiver* receiver = nullptr;
    std::vector<EventLoop::Task> before_start;
    bool claimed = false;
    bool frozen = false;
    Duration down_until{};
  };

  Wires(EventLoop& loop, int size, LinkModel model)
      : SimulatedNetwork(loop), model(model), nodes(size, Node{.ends = std::vector<End>(size)}) {}

  void transmit(int from, int to, Frame frame) {
    End& end = nodes[from].ends[to];
    if (!end.open || nodes[from].frozen) return;
    const std::size_t size = frame.tag == kEnd ? 0 : Frame::kOverhead + frame.body.size();
    const Duration jitter(random_word(model.seed, draws++) % (model.jitter.count() + 1));
    const Duration now = loop.now();
    end.counters.queued += size;
    const Duration sent =
        end.link.send(size, model.bytes_per_second,
                      std::max({now, nodes[from].down_until, nodes[to].down_until}));
    end.last_arrival = std::max(end.last_arrival, sent + model.latency + jitter);

    after(sent - now, [this, &end, size, from] {
      end.counters.sent += size;
      if (end.open && nodes[from].receiver != nullptr) nodes[from].receiver->on_activity();
    });
    // A queue per direction, not the timers, keeps the order: real timers may tie.
    in_flight[{from, to}].push_back(std::move(frame));
    after(end.last_arrival - now, [this, from, to] { arrive(from, to); });
  }

  void arrive(int from, int to) {
    Node& node = nodes[to];
    End& end = node.ends[from];
    if (end.open && node.receiver == nullptr) {
      node.before_start.emplace_back([this, from, to] { arrive(from, to); });
      return;
    }
    auto& queue = in_flight[{from, to}];
    const Frame frame = std::move(queue.front());
    queue.pop_front();
    if (!end.open || node.frozen) return;
    if (frame.tag == kEnd) {
      end.open = false;
      return node.receiver->on_closed(from, "its connection closed");
    }
    end.counters.heard = end.counters.received += Frame::kOverhead + frame.body.size();
    node.receiver->on_frame(from, frame);
    node.receiver->on_activity();
  }

  void close(int rank, int peer) {
    transmit(rank, peer, {kEnd});
    nodes[rank].ends[peer].open = false;
  }

  // Any thread may call this.
  void kill(int rank) {
    after({}, [this, rank] {
      for (int peer = 0; peer < std::ssize(nodes); ++peer) {
        if (peer != rank) close(rank, peer);
      }
    });
  }

  const LinkModel model;
  std::vector<Node> nodes;
  std::map<std::pair<int, int>, std::deque<Frame>> in_flight;
  std::uint64_t draws = 0;
};

class MemoryNetwork::Port final : public Transport {
 public:
  Port(std::shared_ptr<Wires> wires, int rank) : wires_(std::move(wires)), rank_(rank) {}
  ~Port() override { wires_->kill(rank_); }

  void start(Receiver& receiver, const BufferPool& /*pool*/) override {
    Wires::Node& node = wires_->nodes[rank_];
    node.receiver = &receiver;
    for (const auto& arrival : std::exchange(node.before_start, {})) arrival();
  }
  void send(int peer, Frame frame) override { wires_->transmit(rank_, peer, std::move(frame)); }
  void flush() override {}
  void disconnect(int peer) override { wires_->close(rank_, peer); }
  Counters counters(int peer) override { return wires_->nodes[rank_].ends[peer].counters; }

 private:
  std::shared_ptr<Wires> wires_;
  int rank_;
};

MemoryNetwork::MemoryNetwork(std::shared_ptr<EventLoop> loop, int size, LinkModel links)
    : loop_(std::move(loop)) {
  require(size >= 1 && size <= kMaxGroupSize,
          cat("a group has from 1 to ", kMaxGroupSize, " ranks, not ", size));
  wires_ = std::make_shared<Wires>(*loop_, size, links);
}

Endpoint MemoryNetwork::endpoint(int rank) {
  const bool taken = std::exchange(wires_->nodes.at(rank).claimed, true);
  require(!taken, cat("the endpoint of rank ", rank, " is already taken"));
  return {rank, static_cast<int>(wires_->nodes.size()), loop_, std::make_unique<Port>(wires_, rank),
          "memory"};
}

void MemoryNetwork::kill(int rank) {
  static_cast<void>(wires_->nodes.at(rank));
  wires_->kill(rank);
}

void MemoryNetwork::freeze(int rank) {
  wires_->after({}, [&node = wires_->nodes.at(rank)] { node.frozen = true; });
}

void MemoryNetwork::interrupt(int rank, Duration outage) {
  wires_->after({}, [&node = wires_->nodes.at(rank), &loop = *loop_, outage] {
    node.down_until = loop.now() + outage;
  });
}

}  // namespace thinwire
