#pragma once

// How GPU tensors take part in operations. Kernels encode and decode their chunks on the
// operation's own CUDA stream, and only encoded bytes cross to the host. A tensor whose codec or
// dtype has no kernel is copied to the host whole before the other stages, and copied back after
// them.

#include "codec/gpu/launcher.h"
#include "codec/low_rank/pass.h"
#include "collective/operation.h"

namespace thinwire {

/// An operation's GPU resources: its stream, the events that it waits for, and its staged tensors.
class DeviceWork {
 public:
  /// Returns the operation's `DeviceWork`, creating it if needed. The operation will begin only
  /// once the tensor's stream has finished the work queued so far.
  static DeviceWork& for_tensor(Operation& operation, const TensorView& tensor);
  /// Calls `for_tensor` and `stage_tensor` for a tensor, unless it is in host memory.
  static void add_tensor(Operation& operation, OpTensor& tensor, bool on_host);
  explicit DeviceWork(int device) : stream_lease_(device) {}

  /// Whether the callers' streams have finished the work that was queued before the operation.
  bool inputs_ready();
  /// Replaces the tensor's `x` and `out` by contiguous arrays: on the host if `on_host`, or else on
  /// the GPU. Without `reads`, the input is not copied.
  void stage_tensor(OpTensor& tensor, bool on_host, bool reads = true);
  /// These two hand over the pending copies, for a stage to run.
  std::vector<low_rank::Pass> take_input_copies() { return std::move(input_copies_); }
  std::vector<low_rank::Pass> take_output_copies() { return std::move(output_copies_); }

 private:
  std::vector<void*> streams_;  // The callers' streams.
  std::vector<std::unique_ptr<gpu::Event>> input_events_;
  std::deque<gpu::StagedTensor> staged_;
  std::vector<low_rank::Pass> input_copies_;
  std::vector<low_rank::Pass> output_copies_;
  // Declared last, so that its work ends before any memory is freed.
  gpu::StreamLease stream_lease_;
};

/// Adds stages that copy an operation's inputs before its other stages, and its outputs after them.
void add_staging(Operation& operation);

/// Returns the messages, with a host copy in place of each message that is on the pool's GPU.
std::vector<Buffer> copy_to_host(std::span<const Buffer> messages, const BufferPool& pool);

/// The steps of successive chunks, which share a kernel launch. While a model trains, each launch
/// waits for one of the model's kernels to end, so one launch per chunk could not keep a link full.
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

  bool launched() const { return done_event_ != nullptr; }
  void launch();
  /// Whether the batch has been launched, and its kernels and downloads have finished.
  bool ready();

 private:
  Place place_;
  gpu::Launcher launcher_;
  std::vector<Download> downloads_;
  std::size_t message_bytes_ = 0;
  std::unique_ptr<gpu::Event> done_event_;
  bool ready_ = false;
};

/// One iteration's steps on a GPU, with GPU copies of the host's messages and of the result.
class DeviceChunk {
 public:
  /// The chunk joins `batch`, which is first replaced if it is null or has been launched. At most
  /// `steps` steps may be added. With `keep_on_device`, `result` is only a placeholder for the
  /// message on the GPU.
  DeviceChunk(Place place, std::shared_ptr<DeviceBatch>& batch, std::span<const Buffer> messages,
              Buffer result, std::size_t steps, bool keep_on_device);
  ~DeviceChunk();

  /// Adds a step. Its inputs may point into the messages, and its `encoded` into the result.
  void add(Step step, OpTensor& tensor);
  /// Queues the upload of the messages. Returns the message that the steps will produce.
  Buffer start();

  /// The batch may wait for later iterations, to share a kernel launch. Launching the batch ends
  /// that wait.
  DeviceBatch& batch() const { return *batch_; }
  /// Completes the iteration's message. The batch must be ready.
  void finish();

 private:
  struct AddedStep {
    OpTensor* tensor;
    Range encoded;  // The step's bytes in the result.
  };

  // A step's non-finite flag. Kernels write the flag only to set it, so it can stay in pinned
  // memory.
  std::uint32_t* flag(std::size_t step) const {
    return reinterpret_cast<std::uint32_t*>(pinned_.get() + flags_offset_) + step;
  }

  Place place_;
  std::vector<Buffer> messages_;
  Buffer result_;
  bool keep_on_device_;
  // The pinned buffer and the device buffer both hold the messages and then the result, at these
  // byte offsets. In the pinned buffer, the flags follow.
  std::vector<std::size_t> message_offsets_;
  std::size_t result_offset_ = 0;
  std::size_t flags_offset_ = 0;
  gpu::Memory pinned_;
  gpu::Memory device_buffer_;

  std::shared_ptr<DeviceBatch> batch_;
  std::vector<AddedStep> steps_;
  bool finished_ = false;
};

}  // namespace thinwire
