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

/// A pre-shared key, derived from `secret` and `purpose`. Two ends connect only if both match.
class TlsKey {
 public:
  TlsKey(std::string_view secret, std::string_view purpose);

 private:
  friend class Tls;
  std::shared_ptr<ssl_ctx_st> context_;
};

/// One TLS session, as a filter of bytes that does no I/O itself. So a session can move between
/// event loops, and one system call can carry many TLS records. Asio's own SSL stream makes a
/// system call for each record.
class Tls {
 public:
  Tls(const TlsKey& key, bool is_client);

  /// `write` encrypts and `read` decrypts. Each returns how many bytes of `plain` it consumed or
  /// filled, which is 0 until more encrypted bytes have been sent or received. Both also drive the
  /// handshake, and throw `TlsError`. Bytes that `write` did not consume must be passed again.
  std::size_t write(std::span<const std::byte> plain);
  std::size_t read(std::span<std::byte> plain);
  /// Whether the TLS handshake has finished.
  bool established() const;

  /// Encrypted bytes that are ready to send. They stay valid until `sent` reports them as sent.
  std::span<const std::byte> outgoing() const;
  void sent(std::size_t size);
  /// Space for encrypted bytes from the socket. `received` reports how many were written there.
  std::span<std::byte> incoming() const;
  void received(std::size_t size);

 private:
  void check(int result) const;

  TlsKey key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> session_;
  std::unique_ptr<bio_st, void (*)(bio_st*)> wire_;  // The socket's end of OpenSSL's BIO pair.
};

}  // namespace thinwire::tcp
