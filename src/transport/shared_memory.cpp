#include "transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "core/bytes.h"
#include "transport/tcp/token.h"

namespace thinwire {

// A shared mapping of fixed-size slots. Each slot has a reference count that covers all processes.
// Only pages that have been written take memory.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr std::size_t kSlots = 256;
  // Not a power of two, so that the slots in use do not all compete for the same sets of the cache.
  static constexpr std::size_t kSlotBytes = (std::size_t{1} << 20) + (std::size_t{68} << 10);

  struct alignas(64) RefCount {
    std::atomic<std::uint32_t> count;
  };
  static constexpr std::size_t kHeaderBytes = kSlots * sizeof(RefCount);
  static constexpr std::size_t kBytes = kHeaderBytes + kSlots * kSlotBytes;

  /// Maps the file, and takes ownership of `descriptor`. Returns null if the file is not an arena.
  static std::shared_ptr<Arena> map(int descriptor, std::string name) {
    if (descriptor < 0) return nullptr;
    // The seals guarantee that the file cannot shrink under the mapping.
    struct stat file {};
    const bool valid = ::fstat(descriptor, &file) == 0 && file.st_size == kBytes &&
                       ::fcntl(descriptor, F_GET_SEALS) == kSeals;
    void* const base =
        valid ? ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
              : MAP_FAILED;
    if (base != MAP_FAILED) return std::make_shared<Arena>(descriptor, std::move(name), base);
    ::close(descriptor);
    return nullptr;
  }

  Arena(int descriptor, std::string name, void* base)
      : descriptor_(descriptor), name_(std::move(name)), base_(static_cast<std::byte*>(base)) {
    ::madvise(base_, kBytes, MADV_DONTDUMP);
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    ::munmap(base_, kBytes);
    ::close(descriptor_);
  }

  std::string address() const { return cat("/proc/", ::getpid(), "/fd/", descriptor_, " ", name_); }

  /// Returns the lowest free slot, which is the likeliest to be cached. Returns an empty buffer if
  /// no slot is free, or if `size` exceeds a slot.
  Buffer allocate(std::size_t size) {
    for (std::size_t slot = 0; slot < kSlots && size <= kSlotBytes; ++slot) {
      if (ref_count(slot).load(std::memory_order_acquire) != 0) continue;
      add_ref(slot);
      return adopt(slot, size);
    }
    return {};
  }

  std::optional<std::size_t> slot_of(const Buffer& buffer) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(buffer.data()) -
                        reinterpret_cast<std::uintptr_t>(base_ + kHeaderBytes);
    return offset < kSlots * kSlotBytes ? std::optional(offset / kSlotBytes) : std::nullopt;
  }

  void add_ref(std::size_t slot) { ref_count(slot).fetch_add(1, std::memory_order_release); }

  /// Returns a buffer that takes over one reference to `slot`, and releases it on destruction.
  Buffer adopt(std::size_t slot, std::size_t size) {
    const auto release = [self = shared_from_this(), slot](std::byte* /*bytes*/) {
      self->ref_count(slot).fetch_sub(1, std::memory_order_release);
    };
    ref_count(slot).load(std::memory_order_acquire);
    return {{base_ + kHeaderBytes + slot * kSlotBytes, release}, size};
  }

  static constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

 private:
  std::atomic<std::uint32_t>& ref_count(std::size_t slot) {
    return reinterpret_cast<RefCount*>(base_)[slot].count;
  }

  int descriptor_;
  std::string name_;
  std::byte* base_;
};

namespace {

// Maps the arena of another process, or returns null.
std::shared_ptr<Arena> attach(const std::string& address) {
  const auto fields = split(address, ' ');
  if (fields.size() != 2 || !address.starts_with("/proc/")) return nullptr;
  // From another pid namespace the path leads to some other file, which must not even be opened.
  const std::string path(fields[0]);
  std::error_code missing;
  const std::string target = std::filesystem::read_symlink(path, missing);
  if (target != cat("/memfd:", fields[1], " (deleted)")) return nullptr;
  return Arena::map(::open(path.c_str(), O_RDWR | O_CLOEXEC), std::string(fields[1]));
}

class SharedMemoryCarrier final : public Carrier {
 public:
  SharedMemoryCarrier(std::shared_ptr<Arena> own, std::vector<std::shared_ptr<Arena>> peers)
      : own_(std::move(own)), peers_(std::move(peers)) {}

  void start(EventLoop& /*loop*/, Listener& listener) override { listener_ = &listener; }
  bool hears(int peer) const override { return peers_[peer] != nullptr; }
  BufferPool pool() const override {
    return BufferPool([arena = own_](std::size_t size) { return arena->allocate(size); });
  }

  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    Buffer shared = body;
    if (!own_->slot_of(shared)) {  // The payload was allocated elsewhere, or is being forwarded.
      shared = own_->allocate(body.size());
      if (shared.data() == nullptr) return std::nullopt;
      std::memcpy(shared.data(), body.data(), body.size());
    }
    const std::size_t slot = *own_->slot_of(shared);
    own_->add_ref(slot);  // The receiver releases this reference.
    listener_->on_sent(peer);
    return slot;
  }

  void receive(int peer, std::size_t size, std::uint64_t slot) override {
    if (slot >= Arena::kSlots || size > Arena::kSlotBytes) {
      return listener_->on_broken(peer, "it announced a frame outside its shared memory");
    }
    listener_->on_received(peer, peers_[peer]->adopt(slot, size));
  }

 private:
  std::shared_ptr<Arena> own_;
  std::vector<std::shared_ptr<Arena>> peers_;
  Listener* listener_ = nullptr;
};

}  // namespace

std::shared_ptr<Arena> make_arena() {
  const std::string name = "thinwire-" + tcp::random_name();
  const int descriptor = ::memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor >= 0 && ::ftruncate(descriptor, Arena::kBytes) == 0) {
    ::fcntl(descriptor, F_ADD_SEALS, Arena::kSeals);
  }
  return Arena::map(descriptor, name);
}

std::string address_of(const Arena& arena) { return arena.address(); }

std::unique_ptr<Carrier> make_shared_memory_carrier(std::shared_ptr<Arena> own,
                                                    const std::vector<std::string>& addresses) {
  std::vector<std::shared_ptr<Arena>> peers;
  bool any = false;
  for (const std::string& address : addresses) any = peers.emplace_back(attach(address)) || any;
  return any ? std::make_unique<SharedMemoryCarrier>(std::move(own), std::move(peers)) : nullptr;
}

}  // namespace thinwire
