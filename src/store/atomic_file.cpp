#include "store/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>
#include <vector>

#include "core/text.h"
#include "thinwire/core/error.h"

namespace thinwire::kv {
namespace {

namespace fs = std::filesystem;
using Sum = Sha256::Sum;

void check(bool succeeded, const char* action, const std::string& path) {
  if (!succeeded)
    throw Error(cat("cannot ", action, " ", printable(path), ": ", std::strerror(errno)));
}

// Unlike `fs::canonical`, this also follows a link whose target does not exist yet.
fs::path follow_links(fs::path path) {
  std::error_code not_a_link;
  for (fs::path next = fs::read_symlink(path, not_a_link); !not_a_link;
       next = fs::read_symlink(path, not_a_link))
    path = path.parent_path() / next;
  return path;
}

// If a step fails, the temporary file stays more private than the file that it replaces.
void copy_permissions(const std::string& from, const struct stat& status, int to) {
  const bool same_group = ::fchown(to, status.st_uid, status.st_gid) == 0 ||
                          ::fchown(to, static_cast<uid_t>(-1), status.st_gid) == 0;
  constexpr const char* kAcl = "system.posix_acl_access";
  std::vector<char> acl(std::size_t{64} << 10);
  const ssize_t size = ::getxattr(from.c_str(), kAcl, acl.data(), acl.size());
  if (size <= 0) ::fremovexattr(to, kAcl);  // The file may have inherited an ACL from its folder.
  const bool same_access =
      same_group && (size <= 0 || ::fsetxattr(to, kAcl, acl.data(), size, 0) == 0);
  ::fchmod(to, status.st_mode & (same_access ? 0777 : 0707));
}

}  // namespace

AtomicFileWriter::AtomicFileWriter(std::string path)
    : path_(std::move(path)), file_(nullptr, std::fclose) {
  struct stat status {};
  const bool exists = ::stat(checked_path(path_).c_str(), &status) == 0;
  check(exists ? ::access(path_.c_str(), W_OK) == 0 : errno == ENOENT, "write", path_);
  if (exists && !S_ISREG(status.st_mode)) {
    file_.reset(std::fopen(path_.c_str(), "we"));
    check(file_ != nullptr, "write", path_);
    return;
  }
  constexpr std::size_t kLongestStem = 200;  // A name has at most 255 bytes.
  const fs::path target = follow_links(path_);
  target_ = target;
  temp_path_ = target.parent_path() / cat(target.filename().string().substr(0, kLongestStem), ".",
                                          std::random_device()(), ".partial");
  const int fd =
      ::open(temp_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
  check(fd >= 0, "write", path_);
  if (exists) copy_permissions(target_, status, fd);
  file_.reset(::fdopen(fd, "w"));
  check(file_ != nullptr, "write", path_);
}

AtomicFileWriter::~AtomicFileWriter() {
  if (!temp_path_.empty()) std::remove(temp_path_.c_str());
}

void AtomicFileWriter::write(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  digest_.add(bytes);
  check(std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1, "write", path_);
}

void AtomicFileWriter::commit() {
  write(digest_.finish());
  check(std::fflush(file_.get()) == 0, "write", path_);
  if (temp_path_.empty()) return;
  check(::fsync(fileno(file_.get())) == 0 && std::rename(temp_path_.c_str(), target_.c_str()) == 0,
        "write", path_);
  // Sync the folder too, so that the rename survives a power cut where the file system allows.
  const std::string folder = target_.substr(0, target_.rfind('/') + 1) + ".";
  if (const int fd = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC); fd >= 0) {
    ::fsync(fd);
    ::close(fd);
  }
}

ChecksumFileReader::ChecksumFileReader(std::string path)
    : path_(std::move(path)), file_(nullptr, std::fclose) {
  file_.reset(std::fopen(checked_path(path_).c_str(), "re"));
  struct stat status {};
  check(file_ != nullptr && ::fstat(fileno(file_.get()), &status) == 0, "read", path_);
  size_ = std::max<std::uint64_t>(status.st_size, sizeof(Sum)) - sizeof(Sum);
}

void ChecksumFileReader::require(std::uint64_t size) const {
  if (size > remaining())
    throw DecodeError(cat("invalid checkpoint: ", printable(path_), " is cut short or damaged"));
}

void ChecksumFileReader::read(std::span<std::byte> bytes) {
  if (bytes.empty()) return;
  require(bytes.size());
  check(std::fread(bytes.data(), bytes.size(), 1, file_.get()) == 1, "read", path_);
  digest_.add(bytes);
  position_ += bytes.size();
}

void ChecksumFileReader::verify() {
  Sum stored{};
  if (remaining() != 0 || std::fread(stored.data(), stored.size(), 1, file_.get()) != 1 ||
      stored != digest_.finish())
    throw DecodeError(cat("invalid checkpoint: ", printable(path_), " is damaged"));
  std::rewind(file_.get());
  position_ = 0;
}

}  // namespace thinwire::kv
