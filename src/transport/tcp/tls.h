#pragma once

// TLS 1.3 in which a pre-shared key authenticates both ends, beside an ephemeral key exchange.
// There are no certificates.

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "thinwire/core/error.h"

struct bio_st;
struct ssl_ctx_st;
struct ssl_st;

namespace thinwire::tcp {

class TlsError : public Error {
 public:
  using Error::Error;
};

/// Opens connections only to those with the same secret and the same `purpose`.
class TlsKey {
 public:
  TlsKey(std::string_view secret, std::string_view purpose);

 private:
  friend class Tls;
  std::shared_ptr<ssl_ctx_st> context_;
};

/// One connection, as a filter of bytes that does no I/O. So it can move between event loops, and
/// one system call can carry many records, where Asio's own stream makes one for each.
class Tls {
 public:
  Tls(const TlsKey& key, bool dialled);

  /// Each returns how many bytes it took or gave, which is 0 until more have crossed the wire.
  /// They drive the handshake too, and throw `TlsError`. What `write` did not take, it must be
  /// offered again.
  std::size_t write(std::span<const std::byte> plain);
  std::size_t read(std::span<std::byte> plain);
  bool established() const;

  /// What is ready for the wire. It stays put until it has been `sent`.
  std::span<const std::byte> outgoing() const;
  void sent(std::size_t size);
  /// Room for what comes from the wire.
  std::span<std::byte> incoming() const;
  void received(std::size_t size);

 private:
  void check(int result) const;

  TlsKey key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> session_;
  std::unique_ptr<bio_st, void (*)(bio_st*)> wire_;
};

}  // namespace thinwire::tcp
