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

// Slots, and for each a count of the buffers that refer to it, in any process. Only pages that have
// been written take memory.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr std::size_t kSlots = 256;
  // Not a power of two, so that the slots in use do not all compete for the same sets of the cache.
  static constexpr std::size_t kSlotBytes = (std::size_t{1} << 20) + (std::size_t{68} << 10);

  struct alignas(64) Holders {
    std::atomic<std::uint32_t> count;
  };
  static constexpr std::size_t kHeaderBytes = kSlots * sizeof(Holders);
  static constexpr std::size_t kBytes = kHeaderBytes + kSlots * kSlotBytes;

  /// Takes the descriptor over. Null if the file is no arena.
  static std::shared_ptr<Arena> map(int descriptor, std::string name) {
    if (descriptor < 0) return nullptr;
    // The seal says that the file cannot shrink under the mapping.
    struct stat file {};
    const bool sound = ::fstat(descriptor, &file) == 0 && file.st_size == kBytes &&
                       ::fcntl(descriptor, F_GET_SEALS) == kSeals;
    void* const base =
        sound ? ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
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

  /// The lowest free slot, which is the likeliest to be cached, or else an empty buffer.
  Buffer allocate(std::size_t size) {
    for (std::size_t slot = 0; slot < kSlots && size <= kSlotBytes; ++slot) {
      if (holders(slot).load(std::memory_order_acquire) != 0) continue;
      hold(slot);
      return adopt(slot, size);
    }
    return {};
  }

  std::optional<std::size_t> slot_of(const Buffer& buffer) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(buffer.data()) -
                        reinterpret_cast<std::uintptr_t>(base_ + kHeaderBytes);
    return offset < kSlots * kSlotBytes ? std::optional(offset / kSlotBytes) : std::nullopt;
  }

  void hold(std::size_t slot) { holders(slot).fetch_add(1, std::memory_order_release); }

  /// A buffer that ends one hold when it goes.
  Buffer adopt(std::size_t slot, std::size_t size) {
    const auto release = [self = shared_from_this(), slot](std::byte* /*bytes*/) {
      self->holders(slot).fetch_sub(1, std::memory_order_release);
    };
    holders(slot).load(std::memory_order_acquire);
    return {{base_ + kHeaderBytes + slot * kSlotBytes, release}, size};
  }

  static constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

 private:
  std::atomic<std::uint32_t>& holders(std::size_t slot) {
    return reinterpret_cast<Holders*>(base_)[slot].count;
  }

  int descriptor_;
  std::string name_;
  std::byte* base_;
};

namespace {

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

class SharedMemory final : public Carrier {
 public:
  SharedMemory(std::shared_ptr<Arena> own, std::vector<std::shared_ptr<Arena>> peers)
      : own_(std::move(own)), peers_(std::move(peers)) {}

  void start(EventLoop& /*loop*/, Listener& listener) override { listener_ = &listener; }
  bool hears(int peer) const override { return peers_[peer] != nullptr; }
  BufferPool pool() const override {
    return BufferPool([arena = own_](std::size_t size) { return arena->allocate(size); });
  }

  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    Buffer shared = body;
    if (!own_->slot_of(shared)) {  // It is small, or is being passed on.
      shared = own_->allocate(body.size());
      if (shared.data() == nullptr) return std::nullopt;
      std::memcpy(shared.data(), body.data(), body.size());
    }
    const std::size_t slot = *own_->slot_of(shared);
    own_->hold(slot);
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
  return any ? std::make_unique<SharedMemory>(std::move(own), std::move(peers)) : nullptr;
}

}  // namespace thinwire
