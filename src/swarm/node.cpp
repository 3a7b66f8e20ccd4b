#include "swarm/node.h"

namespace thinwire::p2p {
namespace {

PeerInfo to_peer_info(const PeerRecord& record) {
  PeerInfo info{.id = to_hex(record.contact.id),
                .address = record.contact.is_dialable() ? printable(record.contact.address) : "",
                .kind = record.kind,
                .label = printable(record.label),
                .bytes_per_second = record.bandwidth.bytes_per_second,
                .stats = record.stats,
                .age = record.age};
  for (const auto& [key, status] : record.progress_by_key) info.progress[key] = status.progress;
  return info;
}

}  // namespace

Node::Node(Uplink uplink, const SwarmOptions& options)
    : context_(*uplink.loop, uplink.seed, options.heartbeat_timeout),
      rpc_(context_, std::move(uplink.network), options.connections),
      membership_(context_, rpc_, dht_, peer_table_, options, uplink.address) {
  peer_table_.own_record.label = options.label;
  peer_table_.own_record.bandwidth = {options.bytes_per_second};
}

void Node::join(std::function<void(PeerKind, const std::exception_ptr&)> joined) {
  membership_.join([this, joined = std::move(joined)](const std::exception_ptr& error) {
    matchmaker_.open();
    joined(peer_table_.own_record.kind, error);
  });
}

void Node::leave(const std::function<void()>& on_left) {
  while (!running_.empty()) cancel(running_.begin()->first, "the swarm was closed");
  peer_table_.leave();
  rpc_.connections().leave();
  wait_until_closed(context_.now() + context_.heartbeat_interval, on_left);
}

void Node::wait_until_closed(Duration deadline, const std::function<void()>& on_left) {
  if (rpc_.connections().empty() || context_.now() >= deadline) return on_left();
  context_.post_after(context_.tick / 20, [=, this] { wait_until_closed(deadline, on_left); });
}

void Node::average(std::uint64_t op_id, std::shared_ptr<const RoundPlan> plan, RoundOptions options,
                   KeyState key_state, AveragingOp::Callback done) {
  const auto op = std::make_shared<AveragingOp>(
      context_, rpc_, peer_table_, std::move(plan), std::move(options), std::move(key_state),
      [this, op_id, done = std::move(done)](RoundReport report, const KeyState& new_state,
                                            const std::exception_ptr& error) {
        done(std::move(report), new_state, error);
        running_.erase(op_id);
      });
  running_[op_id] = [op](const std::string& reason) { op->cancel(reason); };
  op->start_matchmaking();
}

void Node::download(std::uint64_t op_id, const DownloadOptions& options,
                    std::function<void(Download, const std::exception_ptr&)> done) {
  const auto finish = [=, this, done = std::move(done)](Download result,
                                                        const std::exception_ptr& error) {
    if (options.newer_than && !result.snapshot) release_rounds(options.key);
    done(std::move(result), error);
    running_.erase(op_id);
  };
  const auto client = std::make_shared<SnapshotClient>(
      context_, rpc_, peer_table_, options,
      [finish](Download result) { finish(std::move(result), nullptr); });
  running_[op_id] = [client, finish](const std::string& reason) {
    client->cancel();
    finish({}, std::make_exception_ptr(Error(reason)));
  };
  if (options.newer_than) hold_rounds(options.key, options.hold);
  client->start();
}

void Node::cancel(std::uint64_t op_id, const std::string& reason) {
  if (const auto entry = running_.extract(op_id)) entry.mapped()(reason);
}

void Node::hold_rounds(const std::string& key, Duration limit) {
  peer_table_.own_record.progress_by_key[key].catching_up = true;
  held_until_[key] = context_.now() + limit;
  context_.post_after(limit, [this, key] {
    if (context_.now() >= held_until_[key]) release_rounds(key);
  });
}

void Node::release_rounds(const std::string& key) {
  const auto found = peer_table_.own_record.progress_by_key.find(key);
  if (found != peer_table_.own_record.progress_by_key.end()) found->second.catching_up = false;
  peer_table_.publish_soon();
}

void Node::offer(const std::string& key, QueriedSource source) {
  snapshot_server_.offer(key, std::move(source));
  peer_table_.own_record.progress_by_key[key].offers_state = true;
  peer_table_.publish_soon();
}

void Node::report(const std::string& key, const Progress& progress) {
  peer_table_.own_record.progress_by_key[key].progress = progress;
  release_rounds(key);
}

void Node::withdraw(const std::string& key) {
  snapshot_server_.offer(key, nullptr);
  peer_table_.own_record.progress_by_key.erase(key);
  peer_table_.publish_soon();
}

void Node::peers(bool fresh, std::function<void(std::vector<PeerInfo>)> done) {
  const auto deliver = [done = std::move(done)](const std::vector<PeerRecord>& records) {
    std::vector<PeerInfo> infos;
    infos.reserve(records.size());
    for (const PeerRecord& record : records) infos.push_back(to_peer_info(record));
    done(std::move(infos));
  };
  fresh ? peer_table_.fetch_peers(deliver) : deliver(peer_table_.cached_peers());
}

SwarmStats Node::stats() { return peer_table_.stats(); }

}  // namespace thinwire::p2p
