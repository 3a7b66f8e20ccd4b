#include "core/sha256.h"

#include <openssl/evp.h>

#include "thinwire/core/error.h"

namespace thinwire {

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!state_ || EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) != 1)
    throw Error("OpenSSL has no SHA-256");
}

Sha256& Sha256::add(std::span<const std::byte> bytes) {
  EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Sha256::Sum Sha256::finish() {
  Sum sum{};
  EVP_DigestFinal_ex(state_.get(), reinterpret_cast<unsigned char*>(sum.data()), nullptr);
  *this = Sha256();
  return sum;
}

}  // namespace thinwire
