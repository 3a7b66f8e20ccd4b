#pragma once

#include "swarm/wires.h"
#include "transport/pending_calls.h"

namespace thinwire::p2p {

enum class Method : std::uint8_t {
  kHold,
  kForward,
  kDialBack,
  kVisit,
  kJoin,
  kWithdraw,
  kOpen,
  kReduce,
  kVote,
  kManifest,
  kChunk,
};

struct Nothing {
  static auto fields() { return std::tie(); }
};

/// Requests and their answers, between any two peers. A request is a struct that names its
/// `kMethod` and its `Answer`. A call ends with an answer, a refusal or the loss of the peer, and
/// never before `call` has returned. Rounds and downloads keep deadlines of their own, and the
/// directory's calls fail if a live peer leaves them unanswered for long.
class Calls final : Wires::Listener {
 public:
  template <class Answer>
  struct Reply {
    Answer answer{};
    Buffer body;
    std::optional<std::string> failure;
    bool lost = false;  ///< The failure is no refusal.
  };

  /// Use it once, now or later.
  template <class Answer>
  class Responder {
   public:
    explicit Responder(std::function<void(Reply<std::string>)> send) : send_(std::move(send)) {}
    void operator()(const Answer& answer, Buffer body = {}) const {
      send_({pack(answer), std::move(body)});
    }
    void refuse(std::string why) const { send_({.failure = std::move(why)}); }

   private:
    std::function<void(Reply<std::string>)> send_;
  };

  /// The watch goes on while a copy of this lives.
  using Watch = std::shared_ptr<void>;

  Calls(Self& self, std::unique_ptr<Network> network, std::optional<int> bulk_wires);

  Wires& wires() { return wires_; }
  bool lost(const Id& peer) const { return wires_.lost_at(peer).has_value(); }
  void when_lost(std::function<void(const Id&, bool left)> listener);
  Watch watch(const Contact& peer, std::function<void()> on_lost);

  /// What the handler throws is a refusal.
  template <class Request>
  void serve(std::function<void(Request, Buffer, Responder<typename Request::Answer>)> handler) {
    handlers_[Request::kMethod] = [handler](const Message& request, Done done) {
      handler(unpack<Request>(request.head), request.body,
              Responder<typename Request::Answer>(std::move(done)));
    };
  }

  template <class Request>
  void call(const Contact& to, const Request& request,
            std::function<void(Reply<typename Request::Answer>)> done = {}, Buffer body = {},
            Lane lane = Lane::kControl) {
    using Answer = typename Request::Answer;
    start(to, Request::kMethod, {pack(request), std::move(body)}, lane,
          [done = std::move(done)](Reply<std::string> raw) {
            Reply<Answer> reply{{}, std::move(raw.body), std::move(raw.failure), raw.lost};
            try {
              if (!reply.failure) reply.answer = unpack<Answer>(raw.answer);
            } catch (const DecodeError& error) {
              reply.failure = error.what();
            }
            if (done) done(std::move(reply));
          });
  }

 private:
  using Done = std::function<void(Reply<std::string>)>;
  using Call = PendingCalls<Done>::Call;

  void on_message(int wire, Message message) override;
  void on_cut(int wire, const std::string& why) override;
  void on_lost(const Id& peer, bool left) override;

  void start(const Contact& to, Method method, Message request, Lane lane, Done done,
             std::optional<Method> relayed = {});
  void forward(const Contact& to, Method method, const Message& request, Lane lane, Done done);
  void dispatch(Method method, const Message& request, const Done& done);
  void fail_where(const std::function<bool(const Call&)>& chosen, const Reply<std::string>& reply);
  void hold(const Contact& peer, const std::weak_ptr<std::function<void()>>& on_lost);

  Self& self_;
  std::map<Method, std::function<void(const Message&, Done)>> handlers_;
  std::vector<std::function<void(const Id&, bool)>> loss_listeners_;
  PendingCalls<Done> calls_;
  Wires wires_;
};

template <class Request>
using ReplyTo = Calls::Reply<typename Request::Answer>;
template <class Request>
using ResponderTo = Calls::Responder<typename Request::Answer>;

}  // namespace thinwire::p2p
