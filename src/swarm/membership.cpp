#include "swarm/membership.h"

#include <algorithm>
#include <utility>

#include "transport/tcp/address.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMaxLostAddresses = 32;
// A peer that returns is found again within this part of the time for which it was lost.
constexpr int kRedialsPerOutage = 60;
constexpr Duration kMaxRedialInterval = std::chrono::seconds(30);

constexpr std::string_view kIfRefused = "Give every peer the same run name and the same secret";
constexpr std::string_view kIfUnreachable =
    "Start that peer first, or raise the timeout to wait for it. It must listen on 0.0.0.0 at that "
    "port, which its firewall must admit, and its router forward if it has a private address";

// Asks a peer to dial the caller's address, if the caller has one. The response is the receiver's
// own address.
struct DialBackRequest {
  static constexpr Method kMethod = Method::kDialBack;
  using Response = std::string;
  auto fields() { return std::tie(caller); }

  Contact caller;
};

// Retries once after a quick failure, so that one broken connection does not make the caller a
// client for good.
void dial_back(PeerContext& context, RpcEndpoint& rpc, const Contact& caller,
               const std::function<void(std::optional<std::string> failure)>& done,
               bool may_retry = true) {
  rpc.connections().probe(caller.address, [=, &context, &rpc, started_at = context.now()](
                                              const auto& peer, const std::string& reason) {
    if (peer == caller.id) return done(std::nullopt);
    if (!peer && may_retry && context.now() - started_at < context.heartbeat_interval)
      return dial_back(context, rpc, caller, done, false);
    done(peer ? "another peer is there" : reason);
  });
}

bool on_loopback(const std::string& address) {
  return tcp::is_loopback(address.substr(0, address.rfind(':'))) || address.starts_with("[::1]");
}

}  // namespace

Membership::Membership(PeerContext& context, RpcEndpoint& rpc, Dht& dht, PeerTable& peer_table,
                       SwarmOptions options, std::string address)
    : context_(context),
      rpc_(rpc),
      dht_(dht),
      peer_table_(peer_table),
      options_(std::move(options)),
      address_(std::move(address)) {
  rpc.serve<DialBackRequest>([this](const DialBackRequest& request, const Buffer&,
                                    const auto& respond) {
    if (request.caller.address.empty()) return respond(address_);
    dial_back(context_, rpc_, request.caller, [=, this](const std::optional<std::string>& failure) {
      failure ? respond.refuse(*failure) : respond(address_);
    });
  });
  rpc.add_loss_listener([this](const Id& id, bool left) {
    const auto peer = dht_.routing_table().remove(id);
    if (peer && (!left || std::ranges::count(options_.peers, peer->address) > 0))
      remember_lost(peer->address);
  });
}

void Membership::join(JoinCallback joined) {
  on_joined_ = std::move(joined);
  deadline_ = context_.now() + options_.timeout;
  options_.peers.empty() ? enter_run(std::nullopt, !address_.empty()) : dial_initial_peers();
}

void Membership::dial_initial_peers() {
  entry_found_ = false;
  dial_errors_.clear();
  const std::set<std::string> addresses(options_.peers.begin(), options_.peers.end());
  for (const std::string& address : addresses) {
    rpc_.connections().probe(address,
                             [=, this](const std::optional<Id>& peer, const std::string& reason) {
                               if (entry_found_) return;
                               if (peer && peer != context_.id())
                                 return check_address({*peer, address});
                               // Some routers do not let a host reach its own public address.
                               is_initial_peer_ |= peer.has_value() || address == address_;
                               dial_errors_[address] = reason;
                               if (dial_errors_.size() == addresses.size()) on_all_dials_failed();
                             });
  }
}

void Membership::on_all_dials_failed() {
  if (is_initial_peer_) return enter_run(std::nullopt, /*reachable=*/true);
  std::vector<std::string> errors;
  bool all_refused = true;
  for (const auto& [address, reason] : dial_errors_) {
    errors.push_back(cat(address, " (", reason, ")"));
    all_refused &= reason.starts_with(Network::kRefused);
  }
  const std::string message = cat("cannot join through ", thinwire::join(errors), ". ");
  if (all_refused) return finish(std::make_exception_ptr(Error(cat(message, kIfRefused))));
  if (context_.now() >= deadline_)
    return finish(std::make_exception_ptr(TimeoutError(cat(message, kIfUnreachable))));
  context_.post_after(context_.tick, [this] { dial_initial_peers(); });
}

void Membership::check_address(const Contact& entry) {
  entry_found_ = true;
  rpc_.call(
      entry, DialBackRequest{{context_.id(), address_}},
      [=, this](const ReplyTo<DialBackRequest>& reply) {
        if (reply.lost) {
          dial_errors_ = {{entry.address, *reply.failure}};
          return on_all_dials_failed();
        }
        if (!reply.failure) {
          // If the run extends beyond this machine, its other peers cannot dial a loopback address.
          const bool run_is_remote = on_loopback(entry.address) && !on_loopback(reply.response);
          const bool only_on_loopback =
              run_is_remote && !options_.listen && !options_.kind && on_loopback(address_);
          return enter_run(Contact{entry.id, run_is_remote ? reply.response : entry.address},
                           !address_.empty() && !only_on_loopback);
        }
        if (!options_.kind) return enter_run(entry, /*reachable=*/false);
        finish(std::make_exception_ptr(
            Error(cat(entry.name(), " cannot dial this peer at ", address_, " (", *reply.failure,
                      "). Announce an address that it can reach, or join as a client"))));
      });
}

void Membership::enter_run(const std::optional<Contact>& entry, bool reachable) {
  entry_found_ = true;
  peer_table_.own_record.kind =
      options_.kind.value_or(reachable ? PeerKind::kFull : PeerKind::kClient);
  if (reachable) context_.contact.address = address_;
  if (entry) dht_.routing_table().add(*entry);
  if (peer_table_.own_record.kind == PeerKind::kClient) find_relay(entry);
  // The other initial peers may have started a separate run, or may do so later.
  for (const std::string& address : options_.peers) {
    if (!entry || address != entry->address) remember_lost(address);
  }
  context_.post_every(context_.tick, [this] { redial_lost(); });
  dht_.refresh([this] { peer_table_.start([this] { finish(nullptr); }); });
}

void Membership::finish(const std::exception_ptr& error) {
  if (on_joined_) std::exchange(on_joined_, {})(error);
}

void Membership::remember_lost(const std::string& address) {
  lost_addresses_.emplace(address, LostAddress{context_.now(), context_.now() + context_.tick});
  if (lost_addresses_.size() <= kMaxLostAddresses + options_.peers.size()) return;
  lost_addresses_.erase(std::ranges::min_element(lost_addresses_, {}, [this](const auto& entry) {
    return std::pair(std::ranges::count(options_.peers, entry.first), entry.second.since);
  }));
}

void Membership::redial_lost() {
  if (peer_table_.own_record.kind == PeerKind::kClient && !relay_watch_) find_relay();
  for (auto& [address, lost] : lost_addresses_) {
    if (context_.now() < lost.next_try) continue;
    const Duration backoff =
        std::min((context_.now() - lost.since) / kRedialsPerOutage, kMaxRedialInterval);
    lost.next_try = context_.now() + std::max(backoff, context_.heartbeat_interval);
    rpc_.connections().probe(
        address, [this, dialled = address](const std::optional<Id>& peer, const auto&) {
          if (!peer || lost_addresses_.erase(dialled) == 0 || peer == context_.id()) return;
          dht_.routing_table().add({*peer, dialled});
          dht_.refresh([this] { peer_table_.publish_soon(); });
        });
  }
}

// Watching the relay also keeps the connection through a NAT open.
void Membership::find_relay(std::optional<Contact> relay) {
  if (!relay) {
    const std::vector<Contact> nearest = dht_.routing_table().nearest(context_.id(), 1);
    if (nearest.empty()) return;
    relay = nearest.front();
  }
  context_.contact = {context_.id(), relay->address, relay->id};
  relay_watch_ = rpc_.watch(*relay, [this] { relay_watch_.reset(); });
  peer_table_.publish_soon();
}

}  // namespace thinwire::p2p
