#include "collective/on_device.h"

#include <utility>

#include "collective/factored.h"
#include "core/require.h"

namespace thinwire {
namespace {

constexpr std::size_t kAlignment = 16;
constexpr std::size_t kChunksPerBatch = 16;
constexpr std::size_t kBytesPerBatch = std::size_t{2} << 20;

}  // namespace

DeviceWork& DeviceWork::for_tensor(Operation& operation, const TensorView& tensor) {
  const Place place = tensor.place();
  if (!operation.device) operation.device = std::make_shared<DeviceWork>(place.device);
  DeviceWork& work = *operation.device;
  require(work.stream_lease_.place().device == place.device,
          "the tensors of one call must be on one device");
  if (std::ranges::find(work.streams_, place.stream) == work.streams_.end()) {
    work.streams_.push_back(place.stream);
    work.input_events_.push_back(gpu::runtime().record(place));
  }
  return work;
}

void DeviceWork::add_tensor(Operation& operation, OpTensor& tensor, bool on_host) {
  require(tensor.out.place().device == tensor.x.place().device,
          "out must be on the same device as the input");
  if (tensor.x.place().on_host()) return;
  for_tensor(operation, tensor.out);
  for_tensor(operation, tensor.x).stage_tensor(tensor, on_host);
}

// Polls the events. The library's streams never wait for a caller's stream, which might never reach
// its event.
bool DeviceWork::inputs_ready() {
  while (!input_events_.empty() && input_events_.back()->completed()) input_events_.pop_back();
  return input_events_.empty();
}

void DeviceWork::stage_tensor(OpTensor& tensor, bool on_host, bool reads) {
  const Place work = stream_lease_.place();
  const gpu::StagedTensor& x = staged_.emplace_back(tensor.x, on_host, work);
  const gpu::StagedTensor& out =
      tensor.out.aliases(tensor.x) ? x : staged_.emplace_back(tensor.out, on_host, work);
  tensor.user_tensors = {tensor.x, tensor.out};
  tensor.x = x.view();
  tensor.out = out.view();
  if (reads && x.is_copy()) input_copies_.push_back(low_rank::Pass::single([&x] { x.fetch(); }));
  if (!out.is_copy()) return;
  output_copies_.push_back(low_rank::Pass::single([&tensor, &out, work] {
    if (tensor.writes) out.deliver();
    gpu::runtime().synchronize(work);
  }));
}

void add_staging(Operation& operation) {
  if (!operation.device) return;
  std::vector<Stage>& stages = operation.stages;
  if (auto copies = operation.device->take_input_copies(); !copies.empty()) {
    stages.insert(stages.begin(), compute_stage(std::move(copies), "pack"));
  }
  if (auto copies = operation.device->take_output_copies(); !copies.empty()) {
    stages.push_back(compute_stage(std::move(copies), "unpack"));
  }
}

std::vector<Buffer> copy_to_host(std::span<const Buffer> messages, const BufferPool& pool) {
  std::vector<Buffer> copies(messages.begin(), messages.end());
  for (Buffer& copy : copies) {
    if (!copy.on_device()) continue;
    const Buffer message = std::exchange(copy, pool.allocate(copy.size()));
    gpu::download({copy.data(), copy.size()}, message.data(), gpu::internal_stream(pool.device));
  }
  return copies;
}

void DeviceBatch::end_chunk(std::size_t message_bytes, Download download) {
  downloads_.push_back(download);
  message_bytes_ += message_bytes;
  if (downloads_.size() == kChunksPerBatch || message_bytes_ >= kBytesPerBatch) launch();
}

void DeviceBatch::launch() {
  if (launched()) return;
  launcher_.launch();
  for (const auto& [to, from, size] : downloads_) gpu::runtime().copy(to, from, size, place_);
  done_event_ = gpu::runtime().record(place_);
}

bool DeviceBatch::ready() { return ready_ = ready_ || (launched() && done_event_->completed()); }

DeviceChunk::DeviceChunk(Place place, std::shared_ptr<DeviceBatch>& batch,
                         std::span<const Buffer> messages, Buffer result, std::size_t steps,
                         bool keep_on_device)
    : place_(place),
      messages_(messages.begin(), messages.end()),
      result_(std::move(result)),
      keep_on_device_(keep_on_device) {
  if (!batch || batch->launched()) batch = std::make_shared<DeviceBatch>(place);
  batch_ = batch;
  for (const Buffer& message : messages) {
    message_offsets_.push_back(result_offset_);
    if (!message.on_device()) result_offset_ += round_up(message.size(), kAlignment);
  }
  flags_offset_ = result_offset_ + round_up(result_.size(), kAlignment);
  pinned_ = gpu::allocate_pinned(flags_offset_ + steps * sizeof(std::uint32_t), place.device);
  device_buffer_ = gpu::allocate(flags_offset_, place);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].on_device())
      std::ranges::copy(messages[i].bytes(), pinned_.get() + message_offsets_[i]);
  }
  std::fill_n(flag(0), steps, 0);
  // A message that stays on the GPU needs its padding zeroed there.
  if (keep_on_device_)
    gpu::runtime().clear(device_buffer_.get() + result_offset_, result_.size(), place);
}

void DeviceChunk::add(Step step, OpTensor& tensor) {
  std::vector inputs(step.inputs.begin(), step.inputs.end());
  // The first message left to search. Inputs point into the messages in order, or into none of
  // them.
  std::size_t first = 0;
  for (Operand& input : inputs) {
    for (std::size_t number = first; number < messages_.size(); ++number) {
      const Buffer& message = messages_[number];
      const auto offset = reinterpret_cast<std::uintptr_t>(input.bytes) -
                          reinterpret_cast<std::uintptr_t>(message.data());
      if (offset >= message.size()) continue;
      if (!message.on_device())
        input.bytes = device_buffer_.get() + message_offsets_[number] + offset;
      first = number + 1;
      break;
    }
  }
  step.inputs = inputs;
  Range encoded;
  if (step.encoded) {
    encoded = {static_cast<std::size_t>(step.encoded->bytes - result_.data()),
               step.encoded->format().encoded_size(step.count)};
    step.encoded->bytes = device_buffer_.get() + result_offset_ + encoded.first;
    if (keep_on_device_ && step.encoded->format().randomized()) {
      const std::size_t at = result_offset_ + encoded.first - sizeof(std::uint64_t);
      store(pinned_.get() + at, step.encoded->noise.seed);
      gpu::runtime().copy(device_buffer_.get() + at, pinned_.get() + at, sizeof(std::uint64_t),
                          place_);
    }
  }
  batch_->launcher().add(step, flag(steps_.size()));
  steps_.push_back({&tensor, keep_on_device_ ? Range() : encoded});
}

Buffer DeviceChunk::start() {
  gpu::runtime().copy(device_buffer_.get(), pinned_.get(), result_offset_, place_);
  batch_->end_chunk(flags_offset_,
                    {pinned_.get() + result_offset_, device_buffer_.get() + result_offset_,
                     keep_on_device_ ? 0 : result_.size()});
  std::erase_if(messages_, [](const Buffer& message) { return !message.on_device(); });
  if (!keep_on_device_) return result_;
  return {
      {device_buffer_, device_buffer_.get() + result_offset_}, result_.size(), /*on_device=*/true};
}

// An exception may end an iteration while the GPU still uses the chunk's memory.
DeviceChunk::~DeviceChunk() {
  if (!finished_) gpu::wait_quietly(place_);
}

void DeviceChunk::finish() {
  finished_ = true;
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const auto& [tensor, encoded] = steps_[i];
    tensor->finite &= *flag(i) == 0;
    std::copy_n(pinned_.get() + result_offset_ + encoded.first, encoded.count,
                result_.data() + encoded.first);
  }
}

}  // namespace thinwire
