#pragma once

#include <set>

#include "swarm/self.h"
#include "thinwire/transport/network.h"

namespace thinwire::p2p {

struct Message {
  std::string head;
  Buffer body;
};

/// Tensors have connections of their own, so that nothing urgent queues behind them.
enum class Lane : std::uint8_t { kControl, kBulk };

/// The connections to other peers: who is at the far end, and whether it is alive. They are dialled
/// on demand and closed when idle. Only one that is `awaited` carries heartbeats, so a large swarm
/// at rest is quiet.
class Wires final : Transport::Receiver {
 public:
  static constexpr std::size_t kMostWires = 16384;
  /// Waiting to leave on one wire. It is four times the most that a round has under way.
  static constexpr std::size_t kMostQueued = std::size_t{256} << 20;

  class Listener {
   public:
    virtual void on_message(int wire, Message message) = 0;
    virtual void on_cut(int wire, const std::string& why) = 0;
    /// Before the cuts that go with it. One that has `left` did so on purpose.
    virtual void on_lost(const Id& peer, bool left) = 0;

   protected:
    ~Listener() = default;
  };
  using Found = std::function<void(std::optional<Id> peer, const std::string& why_not)>;

  Wires(Self& self, std::unique_ptr<Network> network, std::optional<int> bulk_wires,
        Listener& listener);

  /// A wire to the peer itself, which may be new. None if it cannot be dialled and has not dialled.
  std::optional<int> route(const Contact& to, Lane lane);
  /// Finds out who is there.
  void probe(const std::string& address, Found found);
  /// Does nothing if the wire has been cut.
  void send(int wire, const Message& message);
  /// Counts the answers that are due on a wire.
  void await(int wire, int more);

  /// When the peer was lost, unless it has been back since or that is long ago.
  std::optional<Duration> lost_at(const Id& peer) const;
  void lose(const Id& peer, const std::string& why);

  /// On one lane, or on all.
  Transport::Counters traffic(std::optional<Lane> lane = {}) const;

  /// Says goodbye on each wire. The far end answers by closing it, once it has all that was sent.
  void leave();
  bool empty() const { return wires_.empty(); }

 private:
  struct Wire {
    std::optional<Id> peer;
    Lane lane = Lane::kControl;
    bool dialled = false;
    bool greeted = false;
    bool clogged = false;
    Found found;
    Duration opened{};
    Duration used{};
    int awaited = 0;
    int silent_ticks = 0;
    Transport::Counters seen;
    std::string head;  // Whose body is next.
  };
  struct Peer {
    std::set<int> wires;
    int silent_ticks = 0;
    std::optional<Duration> round_trip;  // The shortest seen.
  };

  void on_frame(int wire, Frame frame) override;
  void on_activity() override {}
  void on_closed(int wire, const std::string& why) override;

  int dial(const std::string& address, const std::optional<Id>& peer, Lane lane);
  void greet(int wire, const std::optional<Id>& expected, Lane lane);
  void on_greeting(int number, const Frame& frame);
  bool is_clogged(int wire);
  void transmit(int wire, std::uint32_t tag, std::string_view bytes);
  void cut(int number, const std::string& why);
  void mark_lost(const Id& peer, bool left);
  void listen();
  void sweep();
  std::optional<std::string> check(Peer& peer);

  Self& self_;
  const std::optional<int> bulk_wires_;
  Listener& listener_;
  BufferPool pool_;
  std::map<int, Wire> wires_;
  std::map<Id, Peer> peers_;
  std::set<Id> awaited_;
  std::map<Id, Duration> lost_;
  std::map<Lane, Transport::Counters> past_;  // Of wires that have been cut.
  bool leaving_ = false;
  std::unique_ptr<Network> network_;
};

}  // namespace thinwire::p2p
