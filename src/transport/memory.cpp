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

// The links and the frames in flight, shared by the network and by each rank's transport.
struct MemoryNetwork::State : SimulatedNetwork {
  // The tag of the marker frame that closes a connection.
  static constexpr std::uint32_t kCloseTag = ~1U;

  // One rank's end of its connection to one peer.
  struct End {
    Transport::Counters counters;
    LinkQueue link;
    Duration last_arrival{};
    bool open = true;
  };

  // One rank.
  struct Node {
    std::vector<End> ends;  // By peer.
    Transport::Receiver* receiver = nullptr;
    std::vector<EventLoop::Task> before_start;  // Arrivals that wait for `start`.
    bool claimed = false;                       // Whether its endpoint has been handed out.
    bool frozen = false;
    Duration down_until{};
  };

  State(EventLoop& loop, int size, LinkModel model)
      : SimulatedNetwork(loop), model(model), nodes(size, Node{.ends = std::vector<End>(size)}) {}

  void transmit(int from, int to, Frame frame) {
    End& end = nodes[from].ends[to];
    if (!end.open || nodes[from].frozen) return;
    const std::size_t size = frame.tag == kCloseTag ? 0 : Frame::kOverhead + frame.body.size();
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
    // A queue for each direction keeps the frames in order. Timers would not, as real ones may tie.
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
    if (frame.tag == kCloseTag) {
      end.open = false;
      return node.receiver->on_closed(from, "its connection closed");
    }
    end.counters.heard = end.counters.received += Frame::kOverhead + frame.body.size();
    node.receiver->on_frame(from, frame);
    node.receiver->on_activity();
  }

  void close(int rank, int peer) {
    transmit(rank, peer, {kCloseTag});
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
  std::map<std::pair<int, int>, std::deque<Frame>> in_flight;  // By (from, to).
  std::uint64_t draws = 0;  // How many random numbers the jitter has used.
};

class MemoryNetwork::RankTransport final : public Transport {
 public:
  RankTransport(std::shared_ptr<State> state, int rank) : state_(std::move(state)), rank_(rank) {}
  ~RankTransport() override { state_->kill(rank_); }

  void start(Receiver& receiver, const BufferPool& /*pool*/) override {
    State::Node& node = state_->nodes[rank_];
    node.receiver = &receiver;
    for (const auto& arrival : std::exchange(node.before_start, {})) arrival();
  }
  void send(int peer, Frame frame) override { state_->transmit(rank_, peer, std::move(frame)); }
  void flush() override {}
  void disconnect(int peer) override { state_->close(rank_, peer); }
  Counters counters(int peer) override { return state_->nodes[rank_].ends[peer].counters; }

 private:
  std::shared_ptr<State> state_;
  int rank_;
};

MemoryNetwork::MemoryNetwork(std::shared_ptr<EventLoop> loop, int size, LinkModel links)
    : loop_(std::move(loop)) {
  require(size >= 1 && size <= kMaxGroupSize,
          cat("a group has from 1 to ", kMaxGroupSize, " ranks, not ", size));
  state_ = std::make_shared<State>(*loop_, size, links);
}

Endpoint MemoryNetwork::endpoint(int rank) {
  const bool taken = std::exchange(state_->nodes.at(rank).claimed, true);
  require(!taken, cat("the endpoint of rank ", rank, " is already taken"));
  return {rank, static_cast<int>(state_->nodes.size()), loop_,
          std::make_unique<RankTransport>(state_, rank), "memory"};
}

void MemoryNetwork::kill(int rank) {
  static_cast<void>(state_->nodes.at(rank));
  state_->kill(rank);
}

void MemoryNetwork::freeze(int rank) {
  state_->after({}, [&node = state_->nodes.at(rank)] { node.frozen = true; });
}

void MemoryNetwork::interrupt(int rank, Duration outage) {
  state_->after({}, [&node = state_->nodes.at(rank), &loop = *loop_, outage] {
    node.down_until = loop.now() + outage;
  });
}

}  // namespace thinwire
