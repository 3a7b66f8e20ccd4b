// The `Transport` of the TCP engine: one `Connection` to each other rank of a fixed group.

#include "transport/tcp/connection.h"  // Before any of Asio.

#include <netinet/tcp.h>

#include "core/thread_loop.h"
#include "transport/tcp/mesh.h"
#include "transport/tcp/stream.h"

namespace thinwire {
namespace {

using tcp::Connection;

// The group's timeout decides when an outage is fatal. By default, Linux would drop the connection
// after about 15 minutes.
void extend_tcp_timeout(int descriptor) {
  constexpr int kMilliseconds = 24 * 60 * 60 * 1000;
  ::setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &kMilliseconds, sizeof kMilliseconds);
}

class TcpTransport final : public Transport {
 public:
  TcpTransport(asio::io_context& context, std::span<tcp::Stream> streams)
      : connections_(streams.size()) {
    for (int peer = 0; peer < std::ssize(streams); ++peer) {
      tcp::Stream& stream = streams[peer];
      if (!stream.is_open()) continue;
      const auto protocol = stream.local_endpoint().protocol();
      connections_[peer] = std::make_shared<Connection>(context, peer, std::move(stream.tls));
      asio::ip::tcp::socket attached(context, protocol, stream.release());
      extend_tcp_timeout(attached.native_handle());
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

void tcp::install_transport(Endpoint& endpoint, std::span<Stream> streams) {
  auto loop = std::make_shared<ThreadLoop>();
  endpoint.transport = std::make_unique<TcpTransport>(loop->context(), streams);
  endpoint.loop = std::move(loop);
}

}  // namespace thinwire
