#pragma once

// Lets a test feed raw bytes to the TCP engine's code, over a local socket pair.

#include "transport/tcp/connection.h"  // Before any of Asio.

#include <sys/socket.h>

#include <asio/io_context.hpp>
#include <asio/write.hpp>

namespace thinwire::test {

/// Two connected sockets. The code under test gets `near`, and the test writes raw bytes to `far`.
struct SocketPair {
  SocketPair() {
    int ends[2];
    if (::socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) throw std::runtime_error("no sockets");
    near.assign(asio::ip::tcp::v4(), ends[0]);
    far.assign(asio::ip::tcp::v4(), ends[1]);
  }

  /// Writes `bytes` to the far end, and runs the handlers that then become ready at the near end.
  void write(std::span<const std::byte> bytes) {
    std::error_code closed;
    asio::write(far, asio::buffer(bytes.data(), bytes.size()), closed);
    context.poll();
    context.restart();
  }
  void hang_up() { far.shutdown(asio::socket_base::shutdown_send); }

  asio::io_context context;
  asio::ip::tcp::socket near{context};
  asio::ip::tcp::socket far{context};
};

/// Runs a `Connection` on the near end, and records the frames that it delivers.
struct Inbox final : Transport::Receiver {
  explicit Inbox(SocketPair& pair)
      : connection(std::make_shared<tcp::Connection>(pair.context, 0, nullptr)) {
    connection->attach(std::move(pair.near));
    connection->start(*this, {});
  }
  ~Inbox() { connection->close(); }

  void on_frame(int /*peer*/, Frame frame) override { frames.push_back(std::move(frame)); }
  void on_activity() override {}
  void on_closed(int /*peer*/, const std::string& why) override { closed = why; }

  std::shared_ptr<tcp::Connection> connection;
  std::vector<Frame> frames;
  std::string closed;  ///< Why the connection closed. Empty while it is open.
};

}  // namespace thinwire::test
