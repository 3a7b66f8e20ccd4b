#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace thinwire::tcp {

/// 32 hexadecimal digits from OpenSSL's generator.
std::string random_name();

/// HMAC-SHA-256 under the token: shows that the token is known without giving it away.
using Proof = std::array<std::byte, 32>;
Proof prove(std::string_view token, std::span<const std::byte> transcript);
bool same_proof(const Proof& a, const Proof& b);

/// A new token for a job on one host, kept while the job forms in a file that only this user can
/// read. It is how ranks that share nothing but their user come to share a secret.
class TokenFile {
 public:
  TokenFile();
  ~TokenFile();
  TokenFile(const TokenFile&) = delete;
  TokenFile& operator=(const TokenFile&) = delete;

  /// Not secret: rank 0 tells it to anyone who connects.
  const std::string& name() const { return name_; }
  const std::string& token() const { return token_; }

  /// The token of this user's file of that name.
  static std::string read(std::string_view name);

 private:
  std::string name_ = random_name();
  std::string token_ = random_name() + random_name();
};

}  // namespace thinwire::tcp
