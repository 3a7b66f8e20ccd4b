#pragma once

// Typed remote procedure calls (RPCs) between a swarm's peers.

#include "swarm/connection_pool.h"
#include "transport/pending_calls.h"

namespace thinwire::p2p {

/// Identifies a request's type on the wire.
enum class Method : std::uint8_t {
  kLongPoll,
  kForward,
  kDialBack,
  kDht,
  kJoin,
  kWithdraw,
  kOpen,
  kReduce,
  kVote,
  kManifest,
  kChunk,
};

/// A message without fields.
struct Empty {
  static auto fields() { return std::tie(); }
};

/// Sends and serves requests between any two peers, through a relay if the target is a client. A
/// request is a struct that declares its `kMethod` and its `Response` type.
///
/// A call ends with a response, a refusal or the loss of the peer, and its callback never runs
/// before `call` has returned. DHT and dial-back calls also fail if a live peer does not respond
/// for a long time. Other calls have no deadline here, as rounds and downloads keep their own.
class RpcEndpoint final : ConnectionPool::Listener {
 public:
  /// The outcome of a call: a response with its payload, or a failure.
  template <class Response>
  struct Reply {
    Response response{};
    Buffer payload;
    std::optional<std::string> failure;
    bool lost = false;  ///< Whether the call failed because the peer is unreachable.
  };

  /// Responds to one request, or refuses it. Use a responder once, in the handler or later.
  template <class Response>
  class Responder {
   public:
    explicit Responder(std::function<void(Reply<std::string>)> send) : send_(std::move(send)) {}
    void operator()(const Response& response, Buffer payload = {}) const {
      send_({pack(response), std::move(payload)});
    }
    void refuse(std::string reason) const { send_({.failure = std::move(reason)}); }

   private:
    std::function<void(Reply<std::string>)> send_;
  };

  /// A peer is watched for as long as a copy of its handle exists.
  using WatchHandle = std::shared_ptr<void>;

  RpcEndpoint(PeerContext& context, std::unique_ptr<Network> network,
              std::optional<int> bulk_connections);

  ConnectionPool& connections() { return connections_; }
  bool lost(const Id& peer) const { return connections_.lost_at(peer).has_value(); }
  /// Calls `listener` whenever a peer is lost. `left` is true if the peer left on purpose.
  void add_loss_listener(std::function<void(const Id&, bool left)> listener);
  /// Keeps a call to `peer` in flight, and calls `on_lost` if that call fails.
  WatchHandle watch(const Contact& peer, std::function<void()> on_lost);

  /// Registers the handler of a request type. An exception from the handler refuses the request.
  template <class Request>
  void serve(std::function<void(Request, Buffer, Responder<typename Request::Response>)> handler) {
    handlers_[Request::kMethod] = [handler](const RpcMessage& request, Callback done) {
      handler(unpack<Request>(request.header), request.payload,
              Responder<typename Request::Response>(std::move(done)));
    };
  }

  /// Sends a request with an optional payload, and passes the outcome to `done`.
  template <class Request>
  void call(const Contact& to, const Request& request,
            std::function<void(Reply<typename Request::Response>)> done = {}, Buffer payload = {},
            TrafficClass traffic_class = TrafficClass::kControl) {
    using Response = typename Request::Response;
    start(to, Request::kMethod, {pack(request), std::move(payload)}, traffic_class,
          [done = std::move(done)](Reply<std::string> raw) {
            Reply<Response> reply{{}, std::move(raw.payload), std::move(raw.failure), raw.lost};
            try {
              if (!reply.failure) reply.response = unpack<Response>(raw.response);
            } catch (const DecodeError& error) {
              reply.failure = error.what();
            }
            if (done) done(std::move(reply));
          });
  }

 private:
  using Callback = std::function<void(Reply<std::string>)>;
  using Call = PendingCalls<Callback>::Call;

  void on_message(int connection, RpcMessage message) override;
  void on_disconnected(int connection, const std::string& reason) override;
  void on_lost(const Id& peer, bool left) override;

  /// For a request to a relay, `relayed` is the method of the request that is being forwarded.
  void start(const Contact& to, Method method, RpcMessage request, TrafficClass traffic_class,
             Callback done, std::optional<Method> relayed = {});
  void forward(const Contact& to, Method method, const RpcMessage& request,
               TrafficClass traffic_class, Callback done);
  void dispatch(Method method, const RpcMessage& request, const Callback& done);
  void fail_where(const std::function<bool(const Call&)>& predicate,
                  const Reply<std::string>& reply);
  void long_poll(const Contact& peer, const std::weak_ptr<std::function<void()>>& on_lost);

  PeerContext& context_;
  std::map<Method, std::function<void(const RpcMessage&, Callback)>> handlers_;
  std::vector<std::function<void(const Id&, bool)>> loss_listeners_;
  PendingCalls<Callback> pending_;
  ConnectionPool connections_;
};

template <class Request>
using ReplyTo = RpcEndpoint::Reply<typename Request::Response>;
template <class Request>
using ResponderTo = RpcEndpoint::Responder<typename Request::Response>;

}  // namespace thinwire::p2p
