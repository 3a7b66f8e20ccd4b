#include "swarm/node.h"

namespace thinwire::p2p {
namespace {

PeerInfo info_of(const Card& card) {
  PeerInfo info{.id = to_hex(card.contact.id),
                .address = card.contact.direct() ? printable(card.contact.address) : "",
                .kind = card.kind,
                .label = printable(card.label),
                .bytes_per_second = card.bandwidth.bytes_per_second,
                .stats = card.stats,
                .age = card.age};
  for (const auto& [key, standing] : card.standings) info.progress[key] = standing.progress;
  return info;
}

}  // namespace

Node::Node(Uplink uplink, const SwarmOptions& options)
    : self_(*uplink.loop, uplink.seed, options.heartbeat_timeout),
      calls_(self_, std::move(uplink.network), options.connections),
      membership_(self_, calls_, directory_, roster_, options, uplink.address) {
  roster_.card.label = options.label;
  roster_.card.bandwidth = {options.bytes_per_second};
}

void Node::join(std::function<void(PeerKind, const std::exception_ptr&)> joined) {
  membership_.join([this, joined = std::move(joined)](const std::exception_ptr& error) {
    lobby_.open();
    joined(roster_.card.kind, error);
  });
}

void Node::leave(const std::function<void()>& left) {
  while (!running_.empty()) cancel(running_.begin()->first, "the swarm was closed");
  roster_.leave();
  calls_.wires().leave();
  wait_until_gone(self_.now() + self_.beat, left);
}

void Node::wait_until_gone(Duration deadline, const std::function<void()>& left) {
  if (calls_.wires().empty() || self_.now() >= deadline) return left();
  self_.after(self_.tick / 20, [=, this] { wait_until_gone(deadline, left); });
}

void Node::average(std::uint64_t number, std::shared_ptr<const Plan> plan, RoundOptions options,
                   Memory memory, Averaging::Done done) {
  const auto averaging = std::make_shared<Averaging>(
      self_, calls_, roster_, std::move(plan), std::move(options), std::move(memory),
      [this, number, done = std::move(done)](RoundReport report, const Memory& after,
                                             const std::exception_ptr& error) {
        done(std::move(report), after, error);
        running_.erase(number);
      });
  running_[number] = [averaging](const std::string& why) { averaging->cancel(why); };
  averaging->search();
}

void Node::download(std::uint64_t number, const DownloadOptions& options,
                    std::function<void(Download, const std::exception_ptr&)> done) {
  const auto finish = [=, this, done = std::move(done)](Download result,
                                                        const std::exception_ptr& error) {
    if (options.newer_than && !result.snapshot) release_rounds(options.key);
    done(std::move(result), error);
    running_.erase(number);
  };
  const auto downloading = std::make_shared<Downloading>(
      self_, calls_, roster_, options, [finish](Download got) { finish(std::move(got), nullptr); });
  running_[number] = [downloading, finish](const std::string& why) {
    downloading->cancel();
    finish({}, std::make_exception_ptr(Error(why)));
  };
  if (options.newer_than) hold_rounds(options.key, options.hold);
  downloading->start();
}

void Node::cancel(std::uint64_t number, const std::string& why) {
  if (const auto entry = running_.extract(number)) entry.mapped()(why);
}

void Node::hold_rounds(const std::string& key, Duration limit) {
  roster_.card.standings[key].catching_up = true;
  held_until_[key] = self_.now() + limit;
  self_.after(limit, [this, key] {
    if (self_.now() >= held_until_[key]) release_rounds(key);
  });
}

void Node::release_rounds(const std::string& key) {
  const auto found = roster_.card.standings.find(key);
  if (found != roster_.card.standings.end()) found->second.catching_up = false;
  roster_.announce();
}

void Node::offer(const std::string& key, SnapshotSource source) {
  donor_.offer(key, std::move(source));
  roster_.card.standings[key].offers_state = true;
  roster_.announce();
}

void Node::report(const std::string& key, const Progress& progress) {
  roster_.card.standings[key].progress = progress;
  release_rounds(key);
}

void Node::withdraw(const std::string& key) {
  donor_.offer(key, nullptr);
  roster_.card.standings.erase(key);
  roster_.announce();
}

void Node::peers(bool fresh, std::function<void(std::vector<PeerInfo>)> done) {
  const auto list = [done = std::move(done)](const std::vector<Card>& cards) {
    std::vector<PeerInfo> infos;
    infos.reserve(cards.size());
    for (const Card& card : cards) infos.push_back(info_of(card));
    done(std::move(infos));
  };
  fresh ? roster_.read(list) : list(roster_.last_read());
}

SwarmStats Node::stats() { return roster_.stats(); }

}  // namespace thinwire::p2p
