#include "transport/multiplexer.h"

#include <utility>

#include "thinwire/core/error.h"
#include "transport/send_counter.h"

namespace thinwire {
namespace {

constexpr std::uint32_t kHangUp = (1U << Multiplexer::kTagBits) - 1;  // Also the mask of a tag.

}  // namespace

class Multiplexer::Port final : public Transport {
 public:
  Port(std::shared_ptr<Multiplexer> board, std::uint32_t number, std::vector<int> members, int rank)
      : board_(std::move(board)),
        number_(number),
        members_(std::move(members)),
        lines_(members_.size()) {
    for (int peer = 0; peer < std::ssize(members_); ++peer) {
      if (peer != rank) peers_.emplace(members_[peer], peer);
    }
  }

  ~Port() override {
    if (receiver_ == nullptr) return;
    board_->ports_.erase(number_);
    for (const auto& [member, peer] : peers_) disconnect(peer);
    flush();
  }

  BufferPool pool() const override { return board_->pool_; }

  void start(Receiver& receiver, const BufferPool& pool) override {
    receiver_ = &receiver;
    board_->ports_.emplace(number_, this);
    for (const auto& [member, peer] : peers_) {
      lines_[peer].open = true;
      ++board_->connections_[member].users;
    }
    if (!std::exchange(board_->started_, true)) engine().start(*board_, pool);
    for (const auto& [member, peer] : peers_) {
      if (const auto& why = board_->connections_[member].closed) on_closed(member, *why);
    }
  }

  void send(int peer, Frame frame) override {
    if (!lines_[peer].open) return;
    frame.tag |= number_ << kTagBits;
    engine().send(members_[peer], frame);
    lines_[peer].ledger.queue(frame, engine().counters(members_[peer]));
  }

  void flush() override { engine().flush(); }

  void disconnect(int peer) override {
    if (!lines_[peer].open) return;
    Connection& connection = board_->connections_[members_[peer]];
    if (--connection.users > 0) {
      send(peer, {kHangUp, board_->pool_.allocate(0)});
      flush();
    } else {
      connection.closed = connection.closed.value_or("this rank left");
      engine().disconnect(members_[peer]);
    }
    lines_[peer].open = false;
  }

  Counters counters(int peer) override {
    const int member = members_[peer];
    return lines_[peer].ledger.counters(engine().counters(member),
                                        board_->connections_[member].taken);
  }

  void on_frame(int member, Frame frame) {
    const auto peer = open_line_to(member);
    if (!peer) return;
    frame.tag &= kHangUp;
    if (frame.tag == kHangUp) return on_closed(member, "it left the group");
    lines_[*peer].ledger.deliver(frame);
    receiver_->on_frame(*peer, std::move(frame));
  }

  void on_activity() { receiver_->on_activity(); }

  void on_closed(int member, const std::string& why) {
    const auto peer = open_line_to(member);
    if (!peer) return;
    disconnect(*peer);
    receiver_->on_closed(*peer, why);
  }

 private:
  struct Line {
    bool open = false;
    SendCounter ledger;
  };

  Transport& engine() const { return *board_->engine_; }

  std::optional<int> open_line_to(int member) const {
    const auto found = peers_.find(member);
    if (found == peers_.end() || !lines_[found->second].open) return std::nullopt;
    return found->second;
  }

  std::shared_ptr<Multiplexer> board_;
  std::uint32_t number_;
  std::vector<int> members_;
  std::map<int, int> peers_;  // From a rank of the engine to one of the group.
  std::vector<Line> lines_;
  Receiver* receiver_ = nullptr;
};

Multiplexer::Multiplexer(std::unique_ptr<Transport> engine, int size)
    : engine_(std::move(engine)), pool_(engine_->pool()), connections_(size) {}

std::unique_ptr<Transport> Multiplexer::open(std::uint32_t number, std::vector<int> members,
                                             int rank) {
  if (number >= kMostGroups) throw Error("this job has split its groups too many times");
  first_unused_ = number + 1;
  return std::make_unique<Port>(shared_from_this(), number, std::move(members), rank);
}

void Multiplexer::on_frame(int peer, Frame frame) {
  connections_[peer].taken += SendCounter::size_of(frame);
  const auto port = ports_.find(frame.tag >> kTagBits);
  if (port != ports_.end()) port->second->on_frame(peer, std::move(frame));
}

void Multiplexer::on_activity() {
  for (const auto& [number, port] : ports_) port->on_activity();
}

void Multiplexer::on_closed(int peer, const std::string& why) {
  connections_[peer].closed = why;
  for (const auto& [number, port] : ports_) port->on_closed(peer, why);
}

}  // namespace thinwire
