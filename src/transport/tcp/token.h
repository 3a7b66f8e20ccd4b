#pragma once

// A job's token: random names, proofs of knowing the token, and the file that shares it on a host.

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace thinwire::tcp {

/// 32 hexadecimal digits from OpenSSL's generator.
std::string random_name();

/// An HMAC-SHA-256 keyed by the token. It proves knowledge of the token without revealing it.
using Proof = std::array<std::byte, 32>;
Proof prove(std::string_view token, std::span<const std::byte> transcript);
/// Compares in constant time.
bool same_proof(const Proof& a, const Proof& b);

/// A new token for a job on one host. While the job forms, the token is kept in a file that only
/// this user can read. So ranks that have only their user in common come to share a secret.
class TokenFile {
 public:
  TokenFile();
  ~TokenFile();
  TokenFile(const TokenFile&) = delete;
  TokenFile& operator=(const TokenFile&) = delete;

  /// The file's name is not secret: rank 0 tells it to anyone who connects.
  const std::string& name() const { return name_; }
  const std::string& token() const { return token_; }

  /// Reads the token from the file `name`. Throws `Error` unless this user owns such a file.
  static std::string read(std::string_view name);

 private:
  std::string name_ = random_name();
  std::string token_ = random_name() + random_name();
};

}  // namespace thinwire::tcp
