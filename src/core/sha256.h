#pragma once

// SHA-256 digests.

#include <array>
#include <cstddef>
#include <memory>
#include <span>

struct evp_md_ctx_st;

namespace thinwire {

/// An incremental SHA-256 computation, by OpenSSL.
class Sha256 {
 public:
  using Sum = std::array<std::byte, 32>;

  static Sum of(std::span<const std::byte> bytes) { return Sha256().add(bytes).finish(); }

  Sha256();
  Sha256& add(std::span<const std::byte> bytes);
  /// Returns the digest of all bytes added, and resets this object for new input.
  Sum finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

}  // namespace thinwire
