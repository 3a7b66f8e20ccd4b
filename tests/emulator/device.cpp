// The emulated device's memory and streams.

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "codec/gpu/kernels/all.h"
#include "core/float_mode.h"
#include "emulator.h"

namespace thinwire::emulator {
namespace {

constexpr std::size_t kArena = std::size_t{32} << 30;
constexpr std::size_t kPage = 4096;
constexpr std::byte kJunk{0xcd};
constexpr int kPollsBeforeWork = 3;

struct Stream {
  std::deque<std::function<void()>> queued;
  std::uint64_t done = 0;
};

class Device final : public gpu::Runtime {
 public:
  std::byte* allocate(std::size_t size, Place place) override {
    const std::lock_guard lock(mutex_);
    std::byte* const memory = arena_ + used_;
    used_ += reserved(size);
    if (used_ > kArena) throw Error("the emulated device is out of memory");
    sizes_[memory] = size;
    streams_[place.stream].queued.emplace_back([=] { std::fill_n(memory, reserved(size), kJunk); });
    return memory;
  }

  void free(std::byte* memory, Place place) noexcept override {
    const std::lock_guard lock(mutex_);
    const std::size_t size = sizes_.extract(memory).mapped();
    streams_[place.stream].queued.emplace_back([=] {
      if (std::any_of(memory + size, memory + reserved(size),
                      [](std::byte b) { return b != kJunk; })) {
        std::fprintf(stderr, "a kernel wrote past the end of %zu bytes\n", size);
        std::abort();
      }
      ::madvise(memory, reserved(size), MADV_DONTNEED);
    });
  }

  std::byte* allocate_pinned(std::size_t size, int /*device*/) override {
    const std::lock_guard lock(mutex_);
    std::vector<std::byte>& memory = pinned_.emplace_back(size, kJunk);
    return memory.data();
  }

  Place create_stream(int device) override {
    const std::lock_guard lock(mutex_);
    return {device, &handles_.emplace_back()};
  }

  bool is_device_memory(const std::byte* memory, Place /*place*/) override { return owns(memory); }

  void copy(std::byte* to, const std::byte* from, std::size_t size, Place place) override {
    if (size == 0) return;
    const std::lock_guard lock(mutex_);
    if (owns(from) && !owns(to)) counters_.bytes_to_host += size;
    Stream& stream = streams_[place.stream];
    if (is_pageable(from)) {
      stream.queued.emplace_back([to, bytes = std::vector(from, from + size)] {
        std::memcpy(to, bytes.data(), bytes.size());
      });
    } else {
      stream.queued.emplace_back([=] { std::memcpy(to, from, size); });
    }
    if (is_pageable(to)) work(stream, stream.done + stream.queued.size());
  }

  void clear(std::byte* memory, std::size_t size, Place place) override {
    const std::lock_guard lock(mutex_);
    streams_[place.stream].queued.emplace_back([=] { std::memset(memory, 0, size); });
  }

  void launch(const gpu::Kernel& kernel, std::size_t blocks, Place place) override {
    const std::lock_guard lock(mutex_);
    ++counters_.launches;
    const auto run_blocks = [blocks]<class Arguments>(const Arguments& arguments) {
      for (std::uint32_t block = 0; block < blocks; ++block) {
        gpu::MemoryOf<Arguments> memory;
        std::fill_n(reinterpret_cast<std::byte*>(&memory), sizeof memory, kJunk);
        run_block(block, Arguments::kThreads, [&] { run(arguments, memory); });
      }
    };
    streams_[place.stream].queued.emplace_back([=] { std::visit(run_blocks, kernel); });
  }

  std::unique_ptr<gpu::Event> record(Place place) override {
    const std::lock_guard lock(mutex_);
    Stream& stream = streams_[place.stream];
    return std::make_unique<Moment>(*this, stream, stream.done + stream.queued.size());
  }

  void synchronize(Place place) override {
    const std::lock_guard lock(mutex_);
    Stream& stream = streams_[place.stream];
    work(stream, stream.done + stream.queued.size());
  }

  Counters counters() {
    const std::lock_guard lock(mutex_);
    return counters_;
  }

 private:
  class Moment final : public gpu::Event {
   public:
    Moment(Device& device, Stream& stream, std::uint64_t after)
        : device_(device), stream_(stream), after_(after) {}

    bool passed() const override {
      const std::lock_guard lock(device_.mutex_);
      if (++polls_ > kPollsBeforeWork) device_.work(stream_, after_);
      return stream_.done >= after_;
    }

   private:
    Device& device_;
    Stream& stream_;
    std::uint64_t after_;
    mutable int polls_ = 0;
  };

  static std::size_t reserved(std::size_t size) { return round_up(size + 64, kPage); }

  bool owns(const std::byte* memory) const { return memory >= arena_ && memory < arena_ + kArena; }

  bool is_pageable(const std::byte* memory) {
    const auto holds = [memory](const std::vector<std::byte>& bytes) {
      return memory >= bytes.data() && memory < bytes.data() + bytes.size();
    };
    return !owns(memory) && std::none_of(pinned_.begin(), pinned_.end(), holds);
  }

  void work(Stream& stream, std::uint64_t until) {
    if (stream.done >= until) return;
    const DefaultFloatMode float_mode;
    ::mprotect(arena_, used_, PROT_READ | PROT_WRITE);
    for (; stream.done < until; ++stream.done, stream.queued.pop_front()) stream.queued.front()();
    ::mprotect(arena_, used_, PROT_NONE);
  }

  std::mutex mutex_;
  std::byte* const arena_ = static_cast<std::byte*>(
      ::mmap(nullptr, kArena, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::size_t used_ = 0;
  std::map<std::byte*, std::size_t> sizes_;
  std::deque<std::vector<std::byte>> pinned_;
  std::deque<char> handles_;
  std::map<void*, Stream> streams_;
  Counters counters_;
};

Device& device() {
  static auto* const only = new Device;
  return *only;
}

}  // namespace

void install() { gpu::replace_runtime(device()); }

Counters counters() { return device().counters(); }

}  // namespace thinwire::emulator
