#include "transport/tcp/token.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire::tcp {
namespace {

constexpr std::string_view kDigits = "0123456789abcdef";
constexpr std::size_t kNameLength = 32;
constexpr std::string_view kAdvice = ". Give every rank the same THINWIRE_TOKEN instead";

// This ignores TMPDIR, which schedulers may set differently for each rank.
std::string path_of(std::string_view name) { return cat("/tmp/thinwire-", name, ".token"); }

}  // namespace

std::string random_name() {
  std::array<unsigned char, kNameLength> random_bytes{};
  if (RAND_bytes(random_bytes.data(), random_bytes.size()) != 1)
    throw Error("OpenSSL has no random numbers");
  std::string name;
  for (const unsigned char byte : random_bytes) name += kDigits[byte % kDigits.size()];
  return name;
}

Proof prove(std::string_view token, std::span<const std::byte> transcript) {
  const std::string key = cat("thinwire token ", token);
  Proof proof{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(transcript.data()), transcript.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA-256");
  }
  return proof;
}

bool same_proof(const Proof& a, const Proof& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

TokenFile::TokenFile() {
  const std::string path = path_of(name_);
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR);
  const bool written =
      file >= 0 && ::write(file, token_.data(), token_.size()) == std::ssize(token_);
  const std::string why = std::generic_category().message(errno);
  if (file >= 0) ::close(file);
  if (written) return;
  ::unlink(path.c_str());
  throw Error(cat("cannot write the job's token to ", path, " (", why, ")", kAdvice));
}

TokenFile::~TokenFile() { ::unlink(path_of(name_).c_str()); }

std::string TokenFile::read(std::string_view name) {
  if (name.size() != kNameLength || name.find_first_not_of(kDigits) != std::string_view::npos) {
    throw DecodeError("invalid greeting: it names no token file");
  }
  const std::string path = path_of(name);
  const int file = ::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  std::string token(2 * kNameLength, '\0');
  struct stat status {};
  // Another user's file would let that user pose as rank 0.
  const bool good = file >= 0 && ::fstat(file, &status) == 0 && status.st_uid == ::geteuid() &&
                    ::read(file, token.data(), token.size()) == std::ssize(token);
  if (file >= 0) ::close(file);
  if (good) return token;
  throw Error(cat("cannot read the job's token from ", path,
                  ": rank 0 runs as another user or sees another /tmp", kAdvice));
}

}  // namespace thinwire::tcp
