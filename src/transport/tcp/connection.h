#pragma once

// Frames over a connected socket. A frame is its body's length and its tag, 32 bits each, then the
// body.

#include <utility>  // Before Asio, whose version 1.22 forgets it.

#include <asio/ip/tcp.hpp>
#include <deque>
#include <optional>

#include "thinwire/transport/transport.h"
#include "transport/tcp/tls.h"

namespace thinwire::tcp {

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// `peer` is what the receiver is told. `tls` may be null, or under way.
  Connection(asio::io_context& context, int peer, std::unique_ptr<Tls> tls);

  const Transport::Counters& counters() const { return counters_; }

  /// Frames can be sent before the socket is there.
  void attach(asio::ip::tcp::socket socket);
  void start(Transport::Receiver& receiver, const BufferPool& pool);
  void send(Frame frame);
  void flush();
  void close();

 private:
  struct Header {
    std::uint32_t size;
    std::uint32_t tag;
  };
  static_assert(sizeof(Header) == Frame::kOverhead);
  struct Outgoing {
    Header header;
    Buffer body;
  };
  using Gather = std::array<asio::const_buffer, 32>;

  Gather unsent() const;
  void advance(std::size_t size);
  void encrypt();

  std::span<std::byte> missing() const;
  void read();
  void on_read(std::size_t size);
  bool decrypt();
  bool parse(std::size_t size);
  void fail(const std::string& why);

  int peer_;
  asio::ip::tcp::socket socket_;
  std::unique_ptr<Tls> tls_;
  bool closed_ = false;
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

}  // namespace thinwire::tcp
