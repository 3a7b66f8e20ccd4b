#pragma once

// A file that ends with the SHA-256 of all before it. A failure of the system is an `Error`.

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

#include "core/sha256.h"

namespace thinwire::kv {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// It is written beside its path, and takes that over only once it is whole on the disk. As with a
/// plain write, symbolic links are followed, a file keeps its owner and permissions, and a pipe or
/// a device is written to directly.
class SealedWriter {
 public:
  explicit SealedWriter(std::string path);
  /// Without `commit`, it leaves nothing behind.
  ~SealedWriter();
  SealedWriter(const SealedWriter&) = delete;
  SealedWriter& operator=(const SealedWriter&) = delete;

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::string path_;
  std::string target_;  // The path without symbolic links.
  std::string draft_;   // Empty if the path is written to directly.
  OpenFile file_;
  Sha256 digest_;
};

class SealedReader {
 public:
  explicit SealedReader(std::string path);

  /// Before the digest.
  std::uint64_t left() const { return size_ - position_; }
  /// Both throw `DecodeError` if there are not so many.
  void require(std::uint64_t size) const;
  void read(std::span<std::byte> bytes);
  /// Once all has been read: checks the digest, and goes back to the start.
  void verify();

 private:
  std::string path_;
  OpenFile file_;
  Sha256 digest_;
  std::uint64_t size_ = 0;
  std::uint64_t position_ = 0;
};

}  // namespace thinwire::kv
