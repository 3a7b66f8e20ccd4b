#include "store/sealed_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire::kv {
namespace {

using Sum = Sha256::Sum;

void check(bool succeeded, const char* action, const std::string& path) {
  if (!succeeded)
    throw Error(cat("cannot ", action, " ", printable(path), ": ", std::strerror(errno)));
}

}  // namespace

SealedWriter::SealedWriter(std::string path)
    : path_(std::move(path)),
      draft_(cat(checked_path(path_), ".", std::random_device()(), ".partial")),
      file_(nullptr, std::fclose) {
  file_.reset(std::fopen(draft_.c_str(), "wxe"));
  check(file_ != nullptr, "write", path_);
}

SealedWriter::~SealedWriter() { std::remove(draft_.c_str()); }

void SealedWriter::write(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  digest_.add(bytes);
  check(std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1, "write", path_);
}

void SealedWriter::commit() {
  write(digest_.finish());
  check(std::fflush(file_.get()) == 0 && ::fsync(fileno(file_.get())) == 0 &&
            std::rename(draft_.c_str(), path_.c_str()) == 0,
        "write", path_);
  // So that the new name too outlasts a power cut, where the file system can promise that.
  const std::string folder = path_.substr(0, path_.rfind('/') + 1) + ".";
  if (const int handle = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC); handle >= 0) {
    ::fsync(handle);
    ::close(handle);
  }
}

SealedReader::SealedReader(std::string path) : path_(std::move(path)), file_(nullptr, std::fclose) {
  file_.reset(std::fopen(checked_path(path_).c_str(), "re"));
  struct stat about {};
  check(file_ != nullptr && ::fstat(fileno(file_.get()), &about) == 0, "read", path_);
  size_ = std::max<std::uint64_t>(about.st_size, sizeof(Sum)) - sizeof(Sum);
}

void SealedReader::require(std::uint64_t size) const {
  if (size > left())
    throw DecodeError(cat("invalid checkpoint: ", printable(path_), " is cut short or damaged"));
}

void SealedReader::read(std::span<std::byte> bytes) {
  if (bytes.empty()) return;
  require(bytes.size());
  check(std::fread(bytes.data(), bytes.size(), 1, file_.get()) == 1, "read", path_);
  digest_.add(bytes);
  position_ += bytes.size();
}

void SealedReader::verify() {
  Sum stored{};
  if (left() != 0 || std::fread(stored.data(), stored.size(), 1, file_.get()) != 1 ||
      stored != digest_.finish())
    throw DecodeError(cat("invalid checkpoint: ", printable(path_), " is damaged"));
  std::rewind(file_.get());
  position_ = 0;
}

}  // namespace thinwire::kv
