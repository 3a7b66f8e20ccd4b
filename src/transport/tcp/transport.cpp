// A fixed group's connections, one to each other rank.

#include "transport/tcp/connection.h"  // Before any of Asio.

#include <netinet/tcp.h>

#include "core/thread_loop.h"
#include "transport/tcp/mesh.h"

namespace thinwire {
namespace {

using tcp::Connection;

// The group's timeout decides when an outage is fatal. Linux alone would give up after 15 minutes.
void outlast_outages(int descriptor) {
  constexpr int kMilliseconds = 24 * 60 * 60 * 1000;
  ::setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &kMilliseconds, sizeof kMilliseconds);
}

class TcpTransport final : public Transport {
 public:
  TcpTransport(asio::io_context& context, std::vector<tcp::Socket> sockets)
      : connections_(sockets.size()) {
    for (int peer = 0; peer < std::ssize(sockets); ++peer) {
      tcp::Socket& socket = sockets[peer];
      if (!socket.is_open()) continue;
      const auto protocol = socket.is_v6() ? asio::ip::tcp::v6() : asio::ip::tcp::v4();
      connections_[peer] = std::make_shared<Connection>(context, peer, std::move(socket.tls));
      asio::ip::tcp::socket attached(context, protocol, socket.release());
      outlast_outages(attached.native_handle());
      connections_[peer]->attach(std::move(attached));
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
