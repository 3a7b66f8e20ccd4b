#pragma once

// How tensors on a device take part in operations. Kernels code their chunks on a stream of the
// operation's own, and only encoded bytes cross to the host. A tensor whose codec or dtype has no
// kernel is copied to the host whole, before the other stages, and back after them.

#include "codec/gpu/launcher.h"
#include "codec/low_rank/pass.h"
#include "collective/operation.h"

namespace thinwire {

class DeviceWork {
 public:
  /// That of the operation, which begins only once the tensor's stream has come this far.
  static DeviceWork& for_tensor(Operation& operation, const TensorView& tensor);
  /// Does that and `stage` for a member, unless its tensors are on the host.
  static void admit(Operation& operation, Member& member, bool on_host);
  explicit DeviceWork(int device) : session_(device) {}

  bool inputs_ready();
  /// Gives the member plain arrays in place of its tensors: on the device, or else on the host.
  void stage(Member& member, bool on_host, bool reads = true);
  /// Each leaves its copies to a stage.
  std::vector<low_rank::Pass> take_fetches() { return std::move(fetches_); }
  std::vector<low_rank::Pass> take_deliveries() { return std::move(deliveries_); }

 private:
  std::vector<void*> streams_;
  std::vector<std::unique_ptr<gpu::Event>> inputs_;
  std::deque<gpu::Staged> staged_;
  std::vector<low_rank::Pass> fetches_;
  std::vector<low_rank::Pass> deliveries_;
  gpu::Session session_;  // Last, so that its work ends before any memory goes.
};

/// Puts the copies of an operation's tensors around its stages.
void add_staging(Operation& operation);

/// The messages, with a copy on the host for each that is on the pool's device.
std::vector<Buffer> downloaded(std::span<const Buffer> messages, const BufferPool& pool);

/// The steps of successive chunks, which share a kernel launch. While a model trains, each launch
/// waits for one of its kernels to end, so one launch for each chunk could not keep a link full.
class DeviceBatch {
 public:
  /// What is copied to the host once the kernels have run.
  struct Download {
    std::byte* to;
    const std::byte* from;
    std::size_t size;
  };

  explicit DeviceBatch(Place place) : place_(place), launcher_(place) {}

  gpu::Launcher& launcher() { return launcher_; }
  /// Counts a chunk whose steps have been added, and launches if the batch is then full.
  void end_chunk(std::size_t message_bytes, Download download);

  bool launched() const { return ended_ != nullptr; }
  void launch();
  bool ready();

 private:
  Place place_;
  gpu::Launcher launcher_;
  std::vector<Download> downloads_;
  std::size_t message_bytes_ = 0;
  std::unique_ptr<gpu::Event> ended_;
  bool ready_ = false;
};

/// One turn's steps on a device, with a copy there of the host's messages and of the result.
class DeviceChunk {
 public:
  /// It joins `batch`, which is first replaced if it has been launched. At most `steps` will be
  /// added. If the result `stays` on the device, the one on the host only stands in for it.
  DeviceChunk(Place place, std::shared_ptr<DeviceBatch>& batch, std::span<const Buffer> messages,
              Buffer result, std::size_t steps, bool stays);
  ~DeviceChunk();

  /// Its inputs may lie in the messages, and `encoded` in the result.
  void add(Step step, Member& member);
  /// Queues the copy of the messages. Returns the message that the steps will make.
  Buffer start();

  /// The batch may wait for later turns, to share a kernel launch. Launching it ends that wait.
  DeviceBatch& batch() const { return *batch_; }
  /// Once the batch is ready, completes the turn's message.
  void finish();

 private:
  struct Added {
    Member* member;
    Range encoded;  // In the result.
  };

  // One for each step. Kernels write it only on trouble, so it stays in pinned memory.
  std::uint32_t* flag(std::size_t step) const {
    return reinterpret_cast<std::uint32_t*>(pinned_.get() + flags_at_) + step;
  }

  Place place_;
  std::vector<Buffer> messages_;
  Buffer result_;
  bool stays_;
  // Both buffers hold the messages and then the result. The flags follow in the pinned one.
  std::vector<std::size_t> starts_;
  std::size_t result_at_ = 0;
  std::size_t flags_at_ = 0;
  gpu::Memory pinned_;
  gpu::Memory mirror_;

  std::shared_ptr<DeviceBatch> batch_;
  std::vector<Added> added_;
  bool finished_ = false;
};

}  // namespace thinwire
