#include "transport/tcp/stream.h"

#include <asio/read.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/write.hpp>

#include "core/bytes.h"

namespace thinwire::tcp {
namespace {

using asio::awaitable;
using asio::use_awaitable;

Message with_length_prefix(const Message& message) {
  return ByteWriter().put_text(text_of(message)).take();
}

void try_to_drain(Stream& stream) {
  std::error_code ignored;
  const auto bytes = stream.tls->outgoing();
  stream.send(asio::buffer(bytes.data(), bytes.size()), 0, ignored);
}

awaitable<void> drain(Stream& stream) {
  for (auto bytes = stream.tls->outgoing(); !bytes.empty(); bytes = stream.tls->outgoing()) {
    stream.tls->sent(
        co_await stream.async_write_some(asio::buffer(bytes.data(), bytes.size()), use_awaitable));
  }
}

// Calls `operation` (`Tls::write` or `Tls::read`) until it has consumed or filled all of `rest`.
// Whenever the session cannot continue, this moves encrypted bytes to or from the socket.
template <class Byte>
awaitable<void> through_tls(Stream& stream, std::span<Byte> rest,
                            std::size_t (Tls::*operation)(std::span<Byte>)) {
  Tls& tls = *stream.tls;
  while (!rest.empty()) {
    std::size_t size = 0;
    try {
      size = (tls.*operation)(rest);
    } catch (const TlsError&) {
      try_to_drain(stream);  // The TLS alert tells the other end why.
      throw;
    }
    rest = rest.subspan(size);
    if (!tls.outgoing().empty()) {
      co_await drain(stream);
    } else if (size == 0) {
      const auto room = tls.incoming();
      tls.received(
          co_await stream.async_read_some(asio::buffer(room.data(), room.size()), use_awaitable));
    }
  }
}

awaitable<void> read_exactly(Stream& stream, std::span<std::byte> bytes) {
  if (stream.tls) co_return co_await through_tls(stream, bytes, &Tls::read);
  co_await asio::async_read(stream, asio::buffer(bytes.data(), bytes.size()), use_awaitable);
}

}  // namespace

awaitable<void> write_message(Stream& stream, Message message) {
  const Message bytes = with_length_prefix(message);
  if (stream.tls) co_return co_await through_tls(stream, std::span(bytes), &Tls::write);
  co_await asio::async_write(stream, asio::buffer(bytes), use_awaitable);
}

awaitable<Message> read_message(Stream& stream, std::size_t limit) {
  std::uint32_t size = 0;
  co_await read_exactly(stream, std::as_writable_bytes(std::span(&size, 1)));
  if (size > limit) throw DecodeError("invalid greeting: it is too long");
  Message message(size);
  co_await read_exactly(stream, message);
  co_return message;
}

void try_to_write(Stream& stream, const Message& message) {
  const Message bytes = with_length_prefix(message);
  std::error_code ignored;
  if (!stream.tls) {
    stream.send(asio::buffer(bytes), 0, ignored);
  } else if (stream.tls->write(bytes) > 0) {
    try_to_drain(stream);
  }
}

}  // namespace thinwire::tcp
