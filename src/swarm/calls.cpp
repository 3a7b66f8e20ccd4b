#include "swarm/calls.h"

namespace thinwire::p2p {
namespace {

// They may queue behind a round's tensors, if those go through a relay.
constexpr int kPatienceForTheDirectory = 40;

struct Letter {
  enum Kind : std::uint8_t { kRequest, kAnswer, kRefusal, kUnreachable };
  auto fields() { return std::tie(kind, method, call, content); }

  Kind kind;
  Method method;
  std::uint64_t call;
  std::string content;
};

// Answered after a while. Waiting for that is all there is to watching a peer.
struct Hold : Nothing {
  static constexpr Method kMethod = Method::kHold;
  using Answer = Nothing;
};

// Has a relay pass a request on to one of its clients.
struct Forward {
  auto fields() { return std::tie(to, method, request); }

  Id to;
  Method method;
  std::string request;
};

}  // namespace

Calls::Calls(Self& self, std::unique_ptr<Network> network, std::optional<int> bulk_wires)
    : self_(self), wires_(self, std::move(network), bulk_wires, *this) {
  serve<Hold>([this](Hold, const Buffer&, const ResponderTo<Hold>& respond) {
    self_.after(self_.beat, [respond] { respond({}); });
  });
  handlers_[Method::kForward] = [this](const Message& message, Done done) {
    const auto [to, method, request] = unpack<Forward>(message.head);
    if (method == Method::kForward) throw DecodeError("a request is relayed only once");
    start({to}, method, {request, message.body}, Lane::kControl, std::move(done));
  };
  self_.every(self_.patience, [this] {
    fail_where([this](const Call& call) { return call.due < self_.now(); },
               {.failure = "it is alive, and does not answer"});
  });
}

void Calls::start(const Contact& to, Method method, Message request, Lane lane, Done done,
                  std::optional<Method> relayed) {
  if (to.id == self_.id()) {
    return self_.soon([=, this] {
      dispatch(method, request, [=, this](auto reply) { self_.soon([=] { done(reply); }); });
    });
  }
  if (const auto wire = wires_.route(to, lane)) {
    const Method meant = relayed.value_or(method);
    const Duration due = meant == Method::kVisit || meant == Method::kDialBack
                             ? self_.now() + kPatienceForTheDirectory * self_.patience
                             : Duration::max();
    const std::uint64_t id = calls_.add({*wire, due, std::move(done)});
    request.head = pack(Letter{Letter::kRequest, method, id, std::move(request.head)});
    wires_.await(*wire, 1);
    return wires_.send(*wire, request);
  }
  if (to.relay && to.relay != self_.id())
    return forward(to, method, request, lane, std::move(done));
  self_.soon([done] { done({.failure = "there is no way to reach it", .lost = true}); });
}

void Calls::forward(const Contact& to, Method method, const Message& request, Lane lane,
                    Done done) {
  start(
      {*to.relay, to.address}, Method::kForward,
      {pack(Forward{to.id, method, request.head}), request.body}, lane,
      [this, id = to.id, done = std::move(done)](const Reply<std::string>& reply) {
        if (reply.lost) wires_.lose(id, *reply.failure);
        done(reply);
      },
      method);
}

void Calls::dispatch(Method method, const Message& request, const Done& done) {
  try {
    const auto handler = handlers_.find(method);
    if (handler == handlers_.end()) throw DecodeError("it knows no such request");
    handler->second(request, done);
  } catch (const std::exception& error) {
    done({.failure = error.what()});
  }
}

void Calls::on_message(int wire, Message message) {
  Letter letter;
  try {
    letter = unpack<Letter>(message.head);
  } catch (const DecodeError&) {
    return;  // There is no telling whom to answer.
  }
  if (letter.kind == Letter::kRequest) {
    const auto respond = [this, wire, call = letter.call](const Reply<std::string>& reply) {
      const auto kind = !reply.failure ? Letter::kAnswer
                        : reply.lost   ? Letter::kUnreachable
                                       : Letter::kRefusal;
      const Letter answer{kind, {}, call, reply.failure.value_or(reply.answer)};
      wires_.send(wire, {pack(answer), reply.body});
    };
    return dispatch(letter.method, {std::move(letter.content), message.body}, respond);
  }
  if (calls_.find(letter.call, wire) == nullptr) return;
  const Done done = calls_.take(letter.call).done;
  wires_.await(wire, -1);
  if (letter.kind == Letter::kAnswer) return done({std::move(letter.content), message.body});
  done({.failure = printable(letter.content), .lost = letter.kind == Letter::kUnreachable});
}

void Calls::on_cut(int wire, const std::string& why) {
  fail_where([wire](const Call& call) { return call.peer == wire; },
             {.failure = why, .lost = true});
}

void Calls::fail_where(const std::function<bool(const Call&)>& chosen,
                       const Reply<std::string>& reply) {
  calls_.end_if(chosen, [&](const Call& call) {
    wires_.await(call.peer, -1);
    call.done(reply);
  });
}

void Calls::when_lost(std::function<void(const Id&, bool)> listener) {
  loss_listeners_.push_back(std::move(listener));
}

void Calls::on_lost(const Id& peer, bool left) {
  for (const auto& listener : loss_listeners_) listener(peer, left);
}

Calls::Watch Calls::watch(const Contact& peer, std::function<void()> on_lost) {
  const auto token = std::make_shared<std::function<void()>>(std::move(on_lost));
  // Most watches end within a tick, and so cost no message.
  self_.after(self_.tick, [this, peer, weak = std::weak_ptr(token)] { hold(peer, weak); });
  return token;
}

void Calls::hold(const Contact& peer, const std::weak_ptr<std::function<void()>>& on_lost) {
  if (on_lost.expired()) return;
  call(peer, Hold(), [=, this](const ReplyTo<Hold>& reply) {
    if (!reply.failure) return hold(peer, on_lost);
    if (const auto tell = on_lost.lock()) (*tell)();
  });
}

}  // namespace thinwire::p2p
