// Frames over connected sockets. A frame is its body's length and its tag, 32 bits each, then the
// body.

#include <pthread.h>

#include <asio/ip/tcp.hpp>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "core/bytes.h"
#include "core/thread_loop.h"
#include "thinwire/transport/tcp.h"
#include "transport/tcp/mesh.h"

namespace thinwire {
namespace {

struct Header {
  std::uint32_t size;
  std::uint32_t tag;
};
static_assert(sizeof(Header) == Frame::kOverhead);

// The sockets that a forked child closes. If a data loader's workers kept them, a rank's peers
// would not see it die.
class ParentOnly {
 public:
  static ParentOnly& sockets() {
    static auto* const all = new ParentOnly;
    return *all;
  }

  void add(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.insert(descriptor);
  }
  void remove(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.erase(descriptor);
  }

 private:
  ParentOnly() {
    pthread_atfork([] { sockets().mutex_.lock(); }, [] { sockets().mutex_.unlock(); },
                   [] { sockets().close_all(); });
  }

  void close_all() {
    for (const int descriptor : std::exchange(descriptors_, {})) ::close(descriptor);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& context, int peer, tcp::Socket socket)
      : peer_(peer),
        socket_(context, socket.is_v6() ? asio::ip::tcp::v6() : asio::ip::tcp::v4(),
                socket.release()) {
    ParentOnly::sockets().add(socket_.native_handle());
  }

  const Transport::Counters& counters() const { return counters_; }

  void start(Transport::Receiver& receiver, const BufferPool& pool) {
    receiver_ = &receiver;
    pool_ = pool;
    read();
  }

  void send(Frame frame) {
    if (!socket_.is_open()) return;
    counters_.queued += sizeof(Header) + frame.body.size();
    const Header header{static_cast<std::uint32_t>(frame.body.size()), frame.tag};
    outbox_.push_back({header, std::move(frame.body)});
  }

  void flush() {
    if (writing_ || outbox_.empty() || !socket_.is_open()) return;
    writing_ = true;
    socket_.async_write_some(unsent(),
                             [self = shared_from_this()](std::error_code error, auto size) {
                               // Reading reports a broken connection, once it has handed over what
                               // the peer did send.
                               if (!error && self->socket_.is_open()) self->on_written(size);
                             });
  }

  void close() {
    if (!socket_.is_open()) return;
    ParentOnly::sockets().remove(socket_.native_handle());
    std::error_code ignored;
    socket_.close(ignored);
  }

 private:
  struct Outgoing {
    Header header;
    Buffer body;
  };
  using Gather = std::array<asio::const_buffer, 32>;

  Gather unsent() const {
    Gather pieces;
    std::size_t used = 0;
    std::size_t skip = front_sent_;
    const auto add = [&](asio::const_buffer piece) {
      pieces[used++] = piece + skip;
      skip -= std::min(skip, piece.size());
    };
    for (auto frame = outbox_.begin(); frame != outbox_.end() && used < pieces.size(); ++frame) {
      add({&frame->header, sizeof(Header)});
      add({frame->body.data(), frame->body.size()});
    }
    return pieces;
  }

  void on_written(std::size_t size) {
    writing_ = false;
    counters_.sent += size;
    front_sent_ += size;
    while (!outbox_.empty() && front_sent_ >= sizeof(Header) + outbox_.front().body.size()) {
      front_sent_ -= sizeof(Header) + outbox_.front().body.size();
      outbox_.pop_front();
    }
    flush();
    receiver_->on_activity();
  }

  // One call fills the rest of the current body in place, and brings in what follows it.
  void read() {
    const std::array<asio::mutable_buffer, 2> space{
        asio::buffer(frame_ ? frame_->body.data() + filled_ : nullptr, missing()),
        asio::buffer(staging_) + staged_};
    socket_.async_read_some(space, [self = shared_from_this()](std::error_code error, auto size) {
      if (!self->socket_.is_open()) return;
      if (!error) return self->on_read(size);
      self->fail(error == asio::error::eof ? "its connection closed"
                                           : cat("its connection broke (", error.message(), ")"));
    });
  }

  std::size_t missing() const { return frame_ ? frame_->body.size() - filled_ : 0; }

  void on_read(std::size_t size) {
    counters_.heard = counters_.received += size;
    const std::size_t in_place = std::min(size, missing());
    filled_ += in_place;
    std::span<const std::byte> rest(staging_.data(), staged_ + size - in_place);
    bool delivered = false;
    while (socket_.is_open()) {
      if (frame_ && missing() == 0) {
        receiver_->on_frame(peer_, *std::exchange(frame_, std::nullopt));
        delivered = true;
      } else if (!frame_ && rest.size() >= sizeof(Header)) {
        const auto header = load<Header>(rest.data());
        if (header.size > Frame::kMaxSize) return fail("it sent a frame beyond the size limit");
        frame_ = {header.tag, pool_.allocate(header.size)};
        filled_ = std::min<std::size_t>(header.size, rest.size() - sizeof(Header));
        std::memcpy(frame_->body.data(), rest.data() + sizeof(Header), filled_);
        rest = rest.subspan(sizeof(Header) + filled_);
      } else {
        std::memmove(staging_.data(), rest.data(), rest.size());
        staged_ = rest.size();
        break;
      }
    }
    if (delivered) receiver_->on_activity();
    if (socket_.is_open()) read();
  }

  void fail(const std::string& why) {
    close();
    receiver_->on_closed(peer_, why);
  }

  int peer_;
  asio::ip::tcp::socket socket_;
  Transport::Receiver* receiver_ = nullptr;
  BufferPool pool_;
  Transport::Counters counters_;

  std::deque<Outgoing> outbox_;
  std::size_t front_sent_ = 0;
  bool writing_ = false;

  std::optional<Frame> frame_;  // The one coming in.
  std::size_t filled_ = 0;
  std::array<std::byte, 16384> staging_{};
  std::size_t staged_ = 0;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(asio::io_context& context, std::vector<tcp::Socket> sockets)
      : connections_(sockets.size()) {
    for (int peer = 0; peer < std::ssize(sockets); ++peer) {
      if (!sockets[peer].is_open()) continue;
      connections_[peer] = std::make_shared<Connection>(context, peer, std::move(sockets[peer]));
    }
  }
  ~TcpTransport() override {
    for_each([](Connection& connection) { connection.close(); });
  }

  void start(Receiver& receiver, const BufferPool& pool) override {
    for_each([&](Connection& connection) { connection.start(receiver, pool); });
  }
  void send(int peer, Frame frame) override { connections_[peer]->send(std::move(frame)); }
  void flush() override {
    for_each([](Connection& connection) { connection.flush(); });
  }
  void disconnect(int peer) override { connections_[peer]->close(); }
  Counters counters(int peer) override { return connections_[peer]->counters(); }

 private:
  template <class Action>
  void for_each(Action action) {
    for (const auto& connection : connections_) {
      if (connection) action(*connection);
    }
  }

  std::vector<std::shared_ptr<Connection>> connections_;  // Null for this rank.
};

}  // namespace

void tcp::install(Endpoint& endpoint, std::vector<Socket> sockets) {
  auto loop = std::make_shared<ThreadLoop>();
  endpoint.transport = std::make_unique<TcpTransport>(loop->context(), std::move(sockets));
  endpoint.loop = std::move(loop);
}

}  // namespace thinwire
