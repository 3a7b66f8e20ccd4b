#include "transport/multiplexer.h"

#include <utility>

#include "thinwire/core/error.h"
#include "transport/send_counter.h"

namespace thinwire {
namespace {

// The tag by which a group closes its use of a connection that other groups still use. It is also
// the mask of a group's own tag bits.
constexpr std::uint32_t kCloseTag = (1U << Multiplexer::kTagBits) - 1;

}  // namespace

// One group's view of the engine. Here `peer` is a rank in the group, and `member` is the same
// process's rank in the engine.
class Multiplexer::GroupTransport final : public Transport {
 public:
  GroupTransport(std::shared_ptr<Multiplexer> multiplexer, std::uint32_t group_id,
                 std::vector<int> members, int rank)
      : multiplexer_(std::move(multiplexer)),
        group_id_(group_id),
        members_(std::move(members)),
        peer_states_(members_.size()) {
    for (int peer = 0; peer < std::ssize(members_); ++peer) {
      if (peer != rank) peers_.emplace(members_[peer], peer);
    }
  }

  ~GroupTransport() override {
    if (receiver_ == nullptr) return;
    multiplexer_->groups_.erase(group_id_);
    for (const auto& [member, peer] : peers_) disconnect(peer);
    flush();
  }

  BufferPool pool() const override { return multiplexer_->pool_; }

  void start(Receiver& receiver, const BufferPool& pool) override {
    receiver_ = &receiver;
    multiplexer_->groups_.emplace(group_id_, this);
    for (const auto& [member, peer] : peers_) {
      peer_states_[peer].open = true;
      ++multiplexer_->connections_[member].users;
    }
    if (!std::exchange(multiplexer_->started_, true)) engine().start(*multiplexer_, pool);
    for (const auto& [member, peer] : peers_) {
      if (const auto& why = multiplexer_->connections_[member].close_reason)
        on_closed(member, *why);
    }
  }

  void send(int peer, Frame frame) override {
    if (!peer_states_[peer].open) return;
    frame.tag |= group_id_ << kTagBits;
    engine().send(members_[peer], frame);
    peer_states_[peer].counter.queue(frame, engine().counters(members_[peer]));
  }

  void flush() override { engine().flush(); }

  void disconnect(int peer) override {
    if (!peer_states_[peer].open) return;
    Connection& connection = multiplexer_->connections_[members_[peer]];
    if (--connection.users > 0) {
      send(peer, {kCloseTag, multiplexer_->pool_.allocate(0)});
      flush();
    } else {
      connection.close_reason = connection.close_reason.value_or("this rank left");
      engine().disconnect(members_[peer]);
    }
    peer_states_[peer].open = false;
  }

  Counters counters(int peer) override {
    const int member = members_[peer];
    return peer_states_[peer].counter.counters(
        engine().counters(member), multiplexer_->connections_[member].whole_frame_bytes);
  }

  void on_frame(int member, Frame frame) {
    const auto peer = find_open_peer(member);
    if (!peer) return;
    frame.tag &= kCloseTag;
    if (frame.tag == kCloseTag) return on_closed(member, "it left the group");
    peer_states_[*peer].counter.deliver(frame);
    receiver_->on_frame(*peer, std::move(frame));
  }

  void on_activity() { receiver_->on_activity(); }

  void on_closed(int member, const std::string& why) {
    const auto peer = find_open_peer(member);
    if (!peer) return;
    disconnect(*peer);
    receiver_->on_closed(*peer, why);
  }

 private:
  struct PeerState {
    bool open = false;
    SendCounter counter;
  };

  Transport& engine() const { return *multiplexer_->engine_; }

  std::optional<int> find_open_peer(int member) const {
    const auto found = peers_.find(member);
    if (found == peers_.end() || !peer_states_[found->second].open) return std::nullopt;
    return found->second;
  }

  std::shared_ptr<Multiplexer> multiplexer_;
  std::uint32_t group_id_;
  std::vector<int> members_;
  std::map<int, int> peers_;  // Maps `member` to `peer`, for all but this rank.
  std::vector<PeerState> peer_states_;
  Receiver* receiver_ = nullptr;
};

Multiplexer::Multiplexer(std::unique_ptr<Transport> engine, int size)
    : engine_(std::move(engine)), pool_(engine_->pool()), connections_(size) {}

std::unique_ptr<Transport> Multiplexer::open(std::uint32_t group_id, std::vector<int> members,
                                             int rank) {
  if (group_id >= kMaxGroups) throw Error("this job has split its groups too many times");
  first_unused_ = group_id + 1;
  return std::make_unique<GroupTransport>(shared_from_this(), group_id, std::move(members), rank);
}

void Multiplexer::on_frame(int peer, Frame frame) {
  connections_[peer].whole_frame_bytes += SendCounter::size_of(frame);
  const auto group = groups_.find(frame.tag >> kTagBits);
  if (group != groups_.end()) group->second->on_frame(peer, std::move(frame));
}

void Multiplexer::on_activity() {
  for (const auto& [group_id, group] : groups_) group->on_activity();
}

void Multiplexer::on_closed(int peer, const std::string& why) {
  connections_[peer].close_reason = why;
  for (const auto& [group_id, group] : groups_) group->on_closed(peer, why);
}

}  // namespace thinwire
