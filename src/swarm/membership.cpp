#include "swarm/membership.h"

#include <algorithm>
#include <utility>

#include "transport/tcp/address.h"

namespace thinwire::p2p {
namespace {

constexpr std::size_t kMostMissed = 32;
constexpr Duration kLongestPause = std::chrono::seconds(30);

// Asks a peer whether it can dial the caller, if that has an address, and for its own.
struct DialBack {
  static constexpr Method kMethod = Method::kDialBack;
  using Answer = std::string;
  auto fields() { return std::tie(caller); }

  Contact caller;
};

// One connection that breaks must not make a client of a peer for good, so it has another try.
void dial_back(Self& self, Calls& calls, const Contact& caller,
               const std::function<void(std::optional<std::string> failure)>& done,
               bool again = true) {
  calls.wires().probe(caller.address, [=, &self, &calls, begun = self.now()](
                                          const auto& peer, const std::string& why) {
    if (peer == caller.id) return done(std::nullopt);
    if (!peer && again && self.now() - begun < self.beat)
      return dial_back(self, calls, caller, done, false);
    done(peer ? "another peer is there" : why);
  });
}

bool on_loopback(const std::string& address) {
  return tcp::is_loopback(address.substr(0, address.rfind(':'))) || address.starts_with("[::1]");
}

}  // namespace

Membership::Membership(Self& self, Calls& calls, Directory& directory, Roster& roster,
                       SwarmOptions options, std::string address)
    : self_(self),
      calls_(calls),
      directory_(directory),
      roster_(roster),
      options_(std::move(options)),
      address_(std::move(address)) {
  calls.serve<DialBack>([this](const DialBack& asked, const Buffer&, const auto& respond) {
    if (asked.caller.address.empty()) return respond(address_);
    dial_back(self_, calls_, asked.caller, [=, this](const std::optional<std::string>& failure) {
      failure ? respond.refuse(*failure) : respond(address_);
    });
  });
  calls.when_lost([this](const Id& id, bool left) {
    const auto peer = directory_.routing().remove(id);
    if (peer && (!left || std::ranges::count(options_.peers, peer->address) > 0))
      miss(peer->address);
  });
}

void Membership::join(Joined joined) {
  joined_ = std::move(joined);
  deadline_ = self_.now() + options_.timeout;
  options_.peers.empty() ? enter(std::nullopt, !address_.empty()) : knock();
}

void Membership::knock() {
  admitted_ = false;
  troubles_.clear();
  const std::set<std::string> addresses(options_.peers.begin(), options_.peers.end());
  for (const std::string& address : addresses) {
    calls_.wires().probe(address, [=, this](const std::optional<Id>& peer, const std::string& why) {
      if (admitted_) return;
      if (peer && peer != self_.id()) return check_address({*peer, address});
      is_entry_ |= peer.has_value();
      troubles_[address] = why;
      if (troubles_.size() == addresses.size()) on_no_answer();
    });
  }
}

void Membership::on_no_answer() {
  if (is_entry_) return enter(std::nullopt, /*reachable=*/true);
  std::vector<std::string> accounts;
  bool refused = true;
  for (const auto& [address, why] : troubles_) {
    accounts.push_back(cat(address, " (", why, ")"));
    refused &= why.starts_with(Network::kRefused);
  }
  const std::string message = cat("cannot join through ", thinwire::join(accounts));
  if (refused) return finish(std::make_exception_ptr(Error(message)));
  if (self_.now() >= deadline_) return finish(std::make_exception_ptr(TimeoutError(message)));
  self_.after(self_.tick, [this] { knock(); });
}

void Membership::check_address(const Contact& entry) {
  admitted_ = true;
  calls_.call(entry, DialBack{{self_.id(), address_}}, [=, this](const ReplyTo<DialBack>& reply) {
    if (reply.lost) {
      troubles_ = {{entry.address, *reply.failure}};
      return on_no_answer();
    }
    if (!reply.failure) {
      // Loopback is of no use to the rest of a run that reaches beyond this machine.
      const bool beyond = on_loopback(entry.address) && !on_loopback(reply.answer);
      const bool hidden = beyond && !options_.listen && !options_.kind && on_loopback(address_);
      return enter(Contact{entry.id, beyond ? reply.answer : entry.address},
                   !address_.empty() && !hidden);
    }
    if (!options_.kind) return enter(entry, /*reachable=*/false);
    finish(std::make_exception_ptr(
        Error(cat(entry.name(), " cannot dial this peer at ", address_, " (", *reply.failure,
                  "). Announce an address that it can reach, or join as a client"))));
  });
}

void Membership::enter(const std::optional<Contact>& entry, bool reachable) {
  admitted_ = true;
  roster_.card.kind = options_.kind.value_or(reachable ? PeerKind::kFull : PeerKind::kClient);
  if (reachable) self_.contact.address = address_;
  if (entry) directory_.routing().add(*entry);
  if (roster_.card.kind == PeerKind::kClient) find_relay(entry);
  // The others may have begun a run of their own, or may do so later.
  for (const std::string& address : options_.peers) {
    if (!entry || address != entry->address) miss(address);
  }
  self_.every(self_.tick, [this] { seek_missed(); });
  directory_.explore([this] { roster_.start([this] { finish(nullptr); }); });
}

void Membership::finish(const std::exception_ptr& error) {
  if (joined_) std::exchange(joined_, {})(error);
}

void Membership::miss(const std::string& address) {
  missed_.emplace(address, Missed{self_.now(), self_.now() + self_.tick});
  if (missed_.size() <= kMostMissed + options_.peers.size()) return;
  missed_.erase(std::ranges::min_element(missed_, {}, [this](const auto& entry) {
    return std::pair(std::ranges::count(options_.peers, entry.first), entry.second.since);
  }));
}

void Membership::seek_missed() {
  if (roster_.card.kind == PeerKind::kClient && !relay_) find_relay();
  for (auto& [address, missed] : missed_) {
    if (self_.now() < missed.next_try) continue;
    const Duration pause = std::min((self_.now() - missed.since) / 4, kLongestPause);
    missed.next_try = self_.now() + std::max(pause, self_.beat);
    calls_.wires().probe(address, [this, at = address](const std::optional<Id>& peer, const auto&) {
      if (!peer || missed_.erase(at) == 0 || peer == self_.id()) return;
      directory_.routing().add({*peer, at});
      directory_.explore([this] { roster_.announce(); });
    });
  }
}

// Watching it also keeps the way back through a NAT open.
void Membership::find_relay(std::optional<Contact> relay) {
  if (!relay) {
    const std::vector<Contact> near = directory_.routing().nearest(self_.id(), 1);
    if (near.empty()) return;
    relay = near.front();
  }
  self_.contact = {self_.id(), relay->address, relay->id};
  relay_ = calls_.watch(*relay, [this] { relay_.reset(); });
  roster_.announce();
}

}  // namespace thinwire::p2p
