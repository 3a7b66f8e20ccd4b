#pragma once

// The connections between a swarm's peers, and the heartbeats that detect lost peers.

#include <set>

#include "swarm/peer_context.h"
#include "thinwire/transport/network.h"

namespace thinwire::p2p {

/// A serialized header, and an optional payload such as an encoded tensor.
struct RpcMessage {
  std::string header;
  Buffer payload;
};

/// Tensors travel on bulk connections, so that control messages do not queue behind them.
enum class TrafficClass : std::uint8_t { kControl, kBulk };

/// The connections to other peers. The pool knows which peer is at the far end of each connection,
/// and whether that peer is alive. Connections are dialled on demand and closed when idle. Only a
/// connection with pending calls carries heartbeats, so a large idle swarm sends little.
class ConnectionPool final : Transport::Receiver {
 public:
  static constexpr std::size_t kMaxConnections = 16384;
  /// The limit on one connection's send queue: four times the largest `SendWindow`.
  static constexpr std::size_t kMaxQueuedBytes = std::size_t{256} << 20;

  /// Receives the pool's events.
  class Listener {
   public:
    virtual void on_message(int connection, RpcMessage message) = 0;
    virtual void on_disconnected(int connection, const std::string& reason) = 0;
    /// Called before `on_disconnected` for the peer's connections. `left` is true if the peer left
    /// on purpose.
    virtual void on_lost(const Id& peer, bool left) = 0;

   protected:
    ~Listener() = default;
  };
  using ProbeCallback = std::function<void(std::optional<Id> peer, const std::string& failure)>;

  /// `bulk_connections` limits the bulk connections to each peer. By default the round-trip time
  /// sets the limit.
  ConnectionPool(PeerContext& context, std::unique_ptr<Network> network,
                 std::optional<int> bulk_connections, Listener& listener);

  /// Returns the id of a direct connection to the peer, and dials a new connection if necessary.
  /// Returns nothing if the peer cannot be dialled and has not dialled this peer.
  std::optional<int> route(const Contact& to, TrafficClass traffic_class);
  /// Dials an address, and passes the id of the peer there, or the failure, to `on_probed`.
  void probe(const std::string& address, ProbeCallback on_probed);
  /// Does nothing if the connection has been closed.
  void send(int connection, const RpcMessage& message);
  /// Adds `delta` to the connection's count of calls that await a response.
  void add_pending(int connection, int delta);

  /// When the peer was lost. Returns nothing if the peer has reconnected or the loss was long ago.
  std::optional<Duration> lost_at(const Id& peer) const;
  /// Marks the peer as lost, and closes all connections to it.
  void declare_lost(const Id& peer, const std::string& reason);

  /// The bytes sent and received in one traffic class, or by default in all.
  Transport::Counters traffic(std::optional<TrafficClass> traffic_class = {}) const;

  /// Sends a close message on each connection. The far end closes the connection once it has
  /// received everything sent before.
  void leave();
  bool empty() const { return connections_.empty(); }

 private:
  /// One connection. A probe or an incoming connection has no `peer` until the hello arrives.
  struct PeerConnection {
    std::optional<Id> peer;
    TrafficClass traffic_class = TrafficClass::kControl;
    bool dialled = false;  ///< Whether this peer opened the connection.
    bool hello_received = false;
    bool overflowed = false;  ///< Whether the send queue has exceeded its limit.
    ProbeCallback on_probed;
    Duration opened_at{};
    Duration last_used{};
    int pending_calls = 0;
    int silent_ticks = 0;
    Transport::Counters last_counters;  ///< As of the last heartbeat check.
    std::string header;                 ///< A received header whose payload is the next frame.
  };
  /// A peer to which at least one connection is open.
  struct Peer {
    std::set<int> connections;
    int silent_ticks = 0;
    std::optional<Duration> round_trip;  ///< The shortest round trip measured.
  };

  void on_frame(int connection, Frame frame) override;
  void on_activity() override {}
  void on_closed(int connection, const std::string& reason) override;

  int dial(const std::string& address, const std::optional<Id>& peer, TrafficClass traffic_class);
  void send_hello(int connection, const std::optional<Id>& expected, TrafficClass traffic_class);
  void on_hello(int id, const Frame& frame);
  bool has_overflowed(int connection);
  void send_frame(int connection, std::uint32_t tag, std::string_view bytes);
  void disconnect(int id, const std::string& reason);
  void mark_lost(const Id& peer, bool left);
  void check_heartbeats();
  void close_unused();
  std::optional<std::string> check_peer(Peer& peer);

  PeerContext& context_;
  const std::optional<int> bulk_connections_;
  Listener& listener_;
  BufferPool pool_;
  std::map<int, PeerConnection> connections_;
  std::map<Id, Peer> peers_;
  std::set<Id> monitored_;  ///< The peers that may have pending calls.
  std::map<Id, Duration> lost_at_;
  /// The bytes of connections that have been closed.
  std::map<TrafficClass, Transport::Counters> closed_traffic_;
  bool leaving_ = false;
  std::unique_ptr<Network> network_;
};

}  // namespace thinwire::p2p
