#include "swarm/rpc_endpoint.h"

namespace thinwire::p2p {
namespace {

// The deadline of DHT and dial-back calls, in heartbeat timeouts. It is long because these calls
// may queue behind a round's tensors on a connection to a relay.
constexpr int kDhtTimeoutFactor = 40;

// The header of every message. `content` is the serialized request or response, or an error text.
struct RpcHeader {
  enum Kind : std::uint8_t { kRequest, kResponse, kRefusal, kUnreachable };
  auto fields() { return std::tie(kind, method, call, content); }

  Kind kind;
  Method method;
  std::uint64_t call;
  std::string content;
};

// A request that is answered after one heartbeat interval. Watching a peer means repeating it.
struct LongPoll : Empty {
  static constexpr Method kMethod = Method::kLongPoll;
  using Response = Empty;
};

// Asks a relay to pass a request on to one of its clients.
struct ForwardRequest {
  auto fields() { return std::tie(to, method, request); }

  Id to;
  Method method;
  std::string request;
};

}  // namespace

RpcEndpoint::RpcEndpoint(PeerContext& context, std::unique_ptr<Network> network,
                         std::optional<int> bulk_connections)
    : context_(context), connections_(context, std::move(network), bulk_connections, *this) {
  serve<LongPoll>([this](LongPoll, const Buffer&, const ResponderTo<LongPoll>& respond) {
    context_.post_after(context_.heartbeat_interval, [respond] { respond({}); });
  });
  handlers_[Method::kForward] = [this](const RpcMessage& message, Callback done) {
    const auto [to, method, request] = unpack<ForwardRequest>(message.header);
    if (method == Method::kForward) throw DecodeError("a request is relayed only once");
    start({to}, method, {request, message.payload}, TrafficClass::kControl, std::move(done));
  };
  context_.post_every(context_.heartbeat_timeout, [this] {
    fail_where([this](const Call& call) { return call.due < context_.now(); },
               {.failure = "it is alive, and does not answer"});
  });
}

void RpcEndpoint::start(const Contact& to, Method method, RpcMessage request,
                        TrafficClass traffic_class, Callback done, std::optional<Method> relayed) {
  if (to.id == context_.id()) {
    return context_.post([=, this] {
      dispatch(method, request, [=, this](auto reply) { context_.post([=] { done(reply); }); });
    });
  }
  if (const auto connection = connections_.route(to, traffic_class)) {
    const Method final_method = relayed.value_or(method);
    const Duration due = final_method == Method::kDht || final_method == Method::kDialBack
                             ? context_.now() + kDhtTimeoutFactor * context_.heartbeat_timeout
                             : Duration::max();
    const std::uint64_t id = pending_.add({*connection, due, std::move(done)});
    request.header = pack(RpcHeader{RpcHeader::kRequest, method, id, std::move(request.header)});
    connections_.add_pending(*connection, 1);
    return connections_.send(*connection, request);
  }
  if (to.relay && to.relay != context_.id())
    return forward(to, method, request, traffic_class, std::move(done));
  context_.post([done] { done({.failure = "there is no way to reach it", .lost = true}); });
}

void RpcEndpoint::forward(const Contact& to, Method method, const RpcMessage& request,
                          TrafficClass traffic_class, Callback done) {
  start(
      {*to.relay, to.address}, Method::kForward,
      {pack(ForwardRequest{to.id, method, request.header}), request.payload}, traffic_class,
      [this, id = to.id, done = std::move(done)](const Reply<std::string>& reply) {
        if (reply.lost) connections_.declare_lost(id, *reply.failure);
        done(reply);
      },
      method);
}

void RpcEndpoint::dispatch(Method method, const RpcMessage& request, const Callback& done) {
  try {
    const auto handler = handlers_.find(method);
    if (handler == handlers_.end()) throw DecodeError("it knows no such request");
    handler->second(request, done);
  } catch (const std::exception& error) {
    done({.failure = error.what()});
  }
}

void RpcEndpoint::on_message(int connection, RpcMessage message) {
  RpcHeader header;
  try {
    header = unpack<RpcHeader>(message.header);
  } catch (const DecodeError&) {
    // Without a call id, there is no way to respond.
    return;
  }
  if (header.kind == RpcHeader::kRequest) {
    const auto respond = [this, connection, call = header.call](const Reply<std::string>& reply) {
      const auto kind = !reply.failure ? RpcHeader::kResponse
                        : reply.lost   ? RpcHeader::kUnreachable
                                       : RpcHeader::kRefusal;
      const RpcHeader response{kind, {}, call, reply.failure.value_or(reply.response)};
      connections_.send(connection, {pack(response), reply.payload});
    };
    return dispatch(header.method, {std::move(header.content), message.payload}, respond);
  }
  if (pending_.find(header.call, connection) == nullptr) return;
  const Callback done = pending_.take(header.call).done;
  connections_.add_pending(connection, -1);
  if (header.kind == RpcHeader::kResponse)
    return done({std::move(header.content), message.payload});
  done({.failure = printable(header.content), .lost = header.kind == RpcHeader::kUnreachable});
}

void RpcEndpoint::on_disconnected(int connection, const std::string& reason) {
  fail_where([connection](const Call& call) { return call.peer == connection; },
             {.failure = reason, .lost = true});
}

void RpcEndpoint::fail_where(const std::function<bool(const Call&)>& predicate,
                             const Reply<std::string>& reply) {
  pending_.end_if(predicate, [&](const Call& call) {
    connections_.add_pending(call.peer, -1);
    call.done(reply);
  });
}

void RpcEndpoint::add_loss_listener(std::function<void(const Id&, bool)> listener) {
  loss_listeners_.push_back(std::move(listener));
}

void RpcEndpoint::on_lost(const Id& peer, bool left) {
  for (const auto& listener : loss_listeners_) listener(peer, left);
}

RpcEndpoint::WatchHandle RpcEndpoint::watch(const Contact& peer, std::function<void()> on_lost) {
  const auto handle = std::make_shared<std::function<void()>>(std::move(on_lost));
  // Most watches end within a tick, so this delay saves their messages.
  context_.post_after(context_.tick,
                      [this, peer, weak = std::weak_ptr(handle)] { long_poll(peer, weak); });
  return handle;
}

void RpcEndpoint::long_poll(const Contact& peer,
                            const std::weak_ptr<std::function<void()>>& on_lost) {
  if (on_lost.expired()) return;
  call(peer, LongPoll(), [=, this](const ReplyTo<LongPoll>& reply) {
    if (!reply.failure) return long_poll(peer, on_lost);
    if (const auto callback = on_lost.lock()) (*callback)();
  });
}

}  // namespace thinwire::p2p
