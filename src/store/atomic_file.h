#pragma once

// Writes and reads a file that ends with the SHA-256 of its contents. An I/O failure throws
// `Error`.

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>

#include "core/sha256.h"

namespace thinwire::kv {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// Writes a temporary file beside the path, and renames it once it is complete on the disk. As with
/// a plain write, symbolic links are followed, a file keeps its owner and permissions, and a pipe
/// or a device is written to directly.
class AtomicFileWriter {
 public:
  explicit AtomicFileWriter(std::string path);
  /// Removes the temporary file, unless `commit` has renamed it.
  ~AtomicFileWriter();
  AtomicFileWriter(const AtomicFileWriter&) = delete;
  AtomicFileWriter& operator=(const AtomicFileWriter&) = delete;

  void write(std::span<const std::byte> bytes);
  /// Appends the digest, flushes the file to the disk, and renames it.
  void commit();

 private:
  std::string path_;
  std::string target_;     // The path without symbolic links.
  std::string temp_path_;  // Empty if the path is written to directly.
  OpenFile file_;
  Sha256 digest_;
};

/// Reads what an `AtomicFileWriter` wrote, and checks its digest.
class ChecksumFileReader {
 public:
  explicit ChecksumFileReader(std::string path);

  /// The number of unread bytes before the digest.
  std::uint64_t remaining() const { return size_ - position_; }
  /// `require` and `read` throw `DecodeError` if too few bytes remain.
  void require(std::uint64_t size) const;
  void read(std::span<std::byte> bytes);
  /// Checks the digest, and rewinds to the start. Call it once all bytes have been read.
  void verify();

 private:
  std::string path_;
  OpenFile file_;
  Sha256 digest_;
  std::uint64_t size_ = 0;
  std::uint64_t position_ = 0;
};

}  // namespace thinwire::kv
