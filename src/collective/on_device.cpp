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
  require(work.session_.place().device == place.device,
          "the tensors of one call must be on one device");
  if (std::ranges::find(work.streams_, place.stream) == work.streams_.end()) {
    work.streams_.push_back(place.stream);
    work.inputs_.push_back(gpu::runtime().record(place));
  }
  return work;
}

void DeviceWork::admit(Operation& operation, Member& member, bool on_host) {
  require(member.out.place().device == member.x.place().device,
          "out must be on the same device as the input");
  if (member.x.place().on_host()) return;
  for_tensor(operation, member.out);
  for_tensor(operation, member.x).stage(member, on_host);
}

// No stream of ours ever waits for one of the caller's, which might never get there.
bool DeviceWork::inputs_ready() {
  while (!inputs_.empty() && inputs_.back()->passed()) inputs_.pop_back();
  return inputs_.empty();
}

void DeviceWork::stage(Member& member, bool on_host, bool reads) {
  const Place work = session_.place();
  const gpu::Staged& x = staged_.emplace_back(member.x, on_host, work);
  const gpu::Staged& out =
      member.out.aliases(member.x) ? x : staged_.emplace_back(member.out, on_host, work);
  member.given = {member.x, member.out};
  member.x = x.view();
  member.out = out.view();
  if (reads && x.is_copy()) fetches_.push_back(low_rank::Pass::single([&x] { x.fetch(); }));
  if (!out.is_copy()) return;
  deliveries_.push_back(low_rank::Pass::single([&member, &out, work] {
    if (member.writes) out.deliver();
    gpu::runtime().synchronize(work);
  }));
}

void add_staging(Operation& operation) {
  if (!operation.device) return;
  std::vector<Stage>& stages = operation.stages;
  if (auto fetches = operation.device->take_fetches(); !fetches.empty()) {
    stages.insert(stages.begin(), computing(std::move(fetches), "pack"));
  }
  if (auto deliveries = operation.device->take_deliveries(); !deliveries.empty()) {
    stages.push_back(computing(std::move(deliveries), "unpack"));
  }
}

std::vector<Buffer> downloaded(std::span<const Buffer> messages, const BufferPool& pool) {
  std::vector<Buffer> copies(messages.begin(), messages.end());
  for (Buffer& copy : copies) {
    if (!copy.on_device()) continue;
    const Buffer message = std::exchange(copy, pool.allocate(copy.size()));
    gpu::download({copy.data(), copy.size()}, message.data(), gpu::housekeeping(pool.device));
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
  ended_ = gpu::runtime().record(place_);
}

bool DeviceBatch::ready() { return ready_ = ready_ || (launched() && ended_->passed()); }

DeviceChunk::DeviceChunk(Place place, std::shared_ptr<DeviceBatch>& batch,
                         std::span<const Buffer> messages, Buffer result, std::size_t steps,
                         bool stays)
    : place_(place),
      messages_(messages.begin(), messages.end()),
      result_(std::move(result)),
      stays_(stays) {
  if (!batch || batch->launched()) batch = std::make_shared<DeviceBatch>(place);
  batch_ = batch;
  for (const Buffer& message : messages) {
    starts_.push_back(result_at_);
    if (!message.on_device()) result_at_ += round_up(message.size(), kAlignment);
  }
  flags_at_ = result_at_ + round_up(result_.size(), kAlignment);
  pinned_ = gpu::allocate_pinned(flags_at_ + steps * sizeof(std::uint32_t), place.device);
  mirror_ = gpu::allocate(flags_at_, place);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].on_device())
      std::ranges::copy(messages[i].bytes(), pinned_.get() + starts_[i]);
  }
  std::fill_n(flag(0), steps, 0);
  if (stays_)
    gpu::runtime().clear(mirror_.get() + result_at_, result_.size(), place);  // The padding.
}

void DeviceChunk::add(Step step, Member& member) {
  std::vector inputs(step.inputs.begin(), step.inputs.end());
  std::size_t first = 0;  // Inputs lie in the messages in order, or else in none of them.
  for (Operand& input : inputs) {
    for (std::size_t number = first; number < messages_.size(); ++number) {
      const Buffer& message = messages_[number];
      const auto offset = reinterpret_cast<std::uintptr_t>(input.bytes) -
                          reinterpret_cast<std::uintptr_t>(message.data());
      if (offset >= message.size()) continue;
      if (!message.on_device()) input.bytes = mirror_.get() + starts_[number] + offset;
      first = number + 1;
      break;
    }
  }
  step.inputs = inputs;
  Range encoded;
  if (step.encoded) {
    encoded = {static_cast<std::size_t>(step.encoded->bytes - result_.data()),
               step.encoded->format().encoded_size(step.count)};
    step.encoded->bytes = mirror_.get() + result_at_ + encoded.first;
    if (stays_ && step.encoded->format().randomized()) {
      const std::size_t at = result_at_ + encoded.first - sizeof(std::uint64_t);
      store(pinned_.get() + at, step.encoded->noise.seed);
      gpu::runtime().copy(mirror_.get() + at, pinned_.get() + at, sizeof(std::uint64_t), place_);
    }
  }
  batch_->launcher().add(step, flag(added_.size()));
  added_.push_back({&member, stays_ ? Range() : encoded});
}

Buffer DeviceChunk::start() {
  gpu::runtime().copy(mirror_.get(), pinned_.get(), result_at_, place_);
  batch_->end_chunk(flags_at_, {pinned_.get() + result_at_, mirror_.get() + result_at_,
                                stays_ ? 0 : result_.size()});
  std::erase_if(messages_, [](const Buffer& message) { return !message.on_device(); });
  if (!stays_) return result_;
  return {{mirror_, mirror_.get() + result_at_}, result_.size(), /*on_device=*/true};
}

// An exception may end a turn while the device still uses its memory.
DeviceChunk::~DeviceChunk() {
  if (!finished_) gpu::wait_quietly(place_);
}

void DeviceChunk::finish() {
  finished_ = true;
  for (std::size_t i = 0; i < added_.size(); ++i) {
    const auto& [member, encoded] = added_[i];
    member->finite &= *flag(i) == 0;
    std::copy_n(pinned_.get() + result_at_ + encoded.first, encoded.count,
                result_.data() + encoded.first);
  }
}

}  // namespace thinwire
