#include "collective/on_device.h"

#include "collective/factored.h"

namespace thinwire {
namespace {

constexpr std::size_t kAlignment = 16;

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
    stages.insert(stages.begin(), computing(std::move(fetches)));
  }
  if (auto deliveries = operation.device->take_deliveries(); !deliveries.empty()) {
    stages.push_back(computing(std::move(deliveries)));
  }
}

DeviceChunk::DeviceChunk(Place place, std::span<const Buffer> messages, Buffer result,
                         std::size_t steps)
    : place_(place),
      messages_(messages.begin(), messages.end()),
      result_(std::move(result)),
      launcher_(place) {
  for (const Buffer& message : messages) {
    starts_.push_back(flags_at_);
    flags_at_ += round_up(message.size(), kAlignment);
  }
  result_at_ = flags_at_ + round_up(steps * sizeof(std::uint32_t), kAlignment);
  pinned_ = gpu::allocate_pinned(result_at_ + result_.size(), place.device);
  mirror_ = gpu::allocate(result_at_ + result_.size(), place);
  for (std::size_t i = 0; i < messages.size(); ++i)
    std::ranges::copy(messages[i].bytes(), pinned_.get() + starts_[i]);
  std::fill(pinned_.get() + flags_at_, pinned_.get() + result_at_, std::byte{0});
}

void DeviceChunk::add(Step step, Member& member) {
  std::vector inputs(step.inputs.begin(), step.inputs.end());
  std::size_t number = 0;  // Messages come in order, with at most the rank's own tensor among them.
  for (Operand& input : inputs) {
    if (number == messages_.size()) break;
    const auto offset = reinterpret_cast<std::uintptr_t>(input.bytes) -
                        reinterpret_cast<std::uintptr_t>(messages_[number].data());
    if (offset < messages_[number].size()) input.bytes = mirror_.get() + starts_[number++] + offset;
  }
  step.inputs = inputs;
  Range encoded;
  if (step.encoded) {
    encoded = {static_cast<std::size_t>(step.encoded->bytes - result_.data()),
               step.encoded->format().encoded_size(step.count)};
    step.encoded->bytes = mirror_.get() + result_at_ + encoded.first;
  }
  launcher_.add(step, reinterpret_cast<std::uint32_t*>(mirror_.get() + flags_at_) + added_.size());
  added_.push_back({&member, encoded});
}

void DeviceChunk::start() {
  gpu::Runtime& runtime = gpu::runtime();
  runtime.copy(mirror_.get(), pinned_.get(), result_at_, place_);
  launcher_.launch();
  runtime.copy(pinned_.get() + flags_at_, mirror_.get() + flags_at_,
               result_at_ - flags_at_ + result_.size(), place_);
  ended_ = runtime.record(place_);
  mirror_.reset();
  messages_.clear();
}

void DeviceChunk::finish() {
  for (std::size_t i = 0; i < added_.size(); ++i) {
    const auto& [member, encoded] = added_[i];
    member->finite &=
        load<std::uint32_t>(pinned_.get() + flags_at_ + i * sizeof(std::uint32_t)) == 0;
    std::copy_n(pinned_.get() + result_at_ + encoded.first, encoded.count,
                result_.data() + encoded.first);
  }
}

}  // namespace thinwire
