#include "transport/tcp/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "core/bytes.h"
#include "transport/tcp/token.h"

namespace thinwire::tcp {
namespace {

constexpr std::string_view kIdentity = "thinwire";
constexpr std::size_t kBioBufferBytes = std::size_t{128} << 10;

unsigned copy_psk(SSL* session, unsigned char* out, unsigned capacity) {
  const auto& key = *static_cast<const Proof*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(session)));
  if (capacity < key.size()) return 0;
  std::memcpy(out, key.data(), key.size());
  return key.size();
}

unsigned client_psk_callback(SSL* session, const char* /*hint*/, char* identity,
                             unsigned identity_capacity, unsigned char* out, unsigned capacity) {
  if (identity_capacity <= kIdentity.size()) return 0;
  *std::ranges::copy(kIdentity, identity).out = '\0';
  return copy_psk(session, out, capacity);
}

unsigned server_psk_callback(SSL* session, const char* identity, unsigned char* out,
                             unsigned capacity) {
  return identity != nullptr && identity == kIdentity ? copy_psk(session, out, capacity) : 0;
}

}  // namespace

TlsKey::TlsKey(std::string_view secret, std::string_view purpose) {
  const auto key = std::make_shared<Proof>(prove(secret, bytes_of(cat("tls ", purpose))));
  // The deleter captures the key, so that the key lives as long as the context.
  context_.reset(SSL_CTX_new(TLS_method()), [key](SSL_CTX* context) { SSL_CTX_free(context); });
  SSL_CTX* const context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1) {
    throw Error("this OpenSSL has no TLS 1.3");
  }
  SSL_CTX_set_app_data(context, key.get());
  SSL_CTX_set_psk_client_callback(context, client_psk_callback);
  SSL_CTX_set_psk_server_callback(context, server_psk_callback);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
}

Tls::Tls(const TlsKey& key, bool is_client)
    : key_(key), session_(SSL_new(key.context_.get()), SSL_free), wire_(nullptr, BIO_vfree) {
  BIO* inner = nullptr;
  BIO* outer = nullptr;
  if (!session_ || BIO_new_bio_pair(&inner, kBioBufferBytes, &outer, kBioBufferBytes) != 1)
    throw std::bad_alloc();
  wire_.reset(outer);
  SSL_set_bio(session_.get(), inner, inner);
  // No certificate authority is trusted, so a server that offers a certificate in place of the key
  // fails. This server has no certificate to offer, so a client without the key fails too.
  if (is_client) SSL_set_verify(session_.get(), SSL_VERIFY_PEER, nullptr);
  is_client ? SSL_set_connect_state(session_.get()) : SSL_set_accept_state(session_.get());
}

std::size_t Tls::write(std::span<const std::byte> plain) {
  std::size_t size = 0;
  ERR_clear_error();
  check(SSL_write_ex(session_.get(), plain.data(), plain.size(), &size));
  return size;
}

std::size_t Tls::read(std::span<std::byte> plain) {
  std::size_t size = 0;
  ERR_clear_error();
  check(SSL_read_ex(session_.get(), plain.data(), plain.size(), &size));
  return size;
}

bool Tls::established() const { return SSL_is_init_finished(session_.get()) == 1; }

void Tls::check(int result) const {
  const int outcome = SSL_get_error(session_.get(), result);
  if (outcome == SSL_ERROR_NONE || outcome == SSL_ERROR_WANT_READ ||
      outcome == SSL_ERROR_WANT_WRITE)
    return;
  // OpenSSL's error queue belongs to the thread. It is cleared after use, since Python's own
  // OpenSSL calls would trip on an entry that was left.
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  throw TlsError(cat("TLS: ", reason != nullptr ? reason : "closed"));
}

std::span<const std::byte> Tls::outgoing() const {
  char* bytes = nullptr;
  const auto size = static_cast<std::size_t>(std::max(BIO_nread0(wire_.get(), &bytes), 0));
  return {reinterpret_cast<const std::byte*>(bytes), size};
}

void Tls::sent(std::size_t size) {
  char* bytes = nullptr;
  BIO_nread(wire_.get(), &bytes, static_cast<int>(size));
}

std::span<std::byte> Tls::incoming() const {
  char* space = nullptr;
  const auto size = static_cast<std::size_t>(std::max(BIO_nwrite0(wire_.get(), &space), 0));
  return {reinterpret_cast<std::byte*>(space), size};
}

void Tls::received(std::size_t size) {
  char* space = nullptr;
  BIO_nwrite(wire_.get(), &space, static_cast<int>(size));
}

}  // namespace thinwire::tcp
