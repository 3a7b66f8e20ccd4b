#include "collective/chunks.h"

#include <algorithm>

#include "codec/arrays.h"
#include "collective/on_device.h"
#include "core/bytes.h"

namespace thinwire {
namespace {

constexpr std::size_t kAlignment = 8;
// How much larger a chunk may be inside a host, so that those between hosts are not tiny.
constexpr std::size_t kLocalExcess = 2;

const Codec& codec_of(const Member& member, Hop hop) {
  static const Codec& exact = *new Codec();  // An operation may be running when main returns.
  if (hop == Hop::kOut) return member.codec;
  if (hop == Hop::kBack) return member.reply;
  return hop == Hop::kLocal ? member.local : exact;
}

// A host's exact sum stays in fp32 until the other hosts' have been added.
DType dtype_of(const Member& member, Hop hop) {
  const bool partial_sum = hop == Hop::kKept || (hop == Hop::kOut && member.two_level);
  return partial_sum ? wide(member.x.dtype()) : member.x.dtype();
}

std::size_t seed_size(const Codec& codec) { return codec.randomized() ? sizeof(std::uint64_t) : 0; }

std::size_t wire_bound(const Segment& segment, Hop hop) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::size_t payload = payload_bound(codec, dtype_of(*segment.member, hop), segment.count);
  return seed_size(codec) + round_up(payload, kAlignment);
}

std::size_t wire_bound(const Chunk& chunk, Hop hop) {
  std::size_t size = 0;
  for (const Segment& segment : chunk) size += wire_bound(segment, hop);
  return size;
}

// A whole number of blocks of every codec and the residual, and long enough to take whole words.
std::size_t unit_of(const Member& member) {
  const auto block = [](const Codec& codec) -> std::size_t {
    if (codec.exact()) return codec.packed() ? lossless::kBlock : 1;
    const bool coarse = codec.has_feedback() && codec.feedback()->bits == 8;
    return std::max(codec.format()->block_length(), coarse ? Residual::kBlock : 1);
  };
  return std::max({std::size_t{64}, block(member.codec), block(member.reply), block(member.local)});
}

Operand operand_at(const Segment& segment, Hop hop, const std::byte* at, bool on_device = false) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::uint64_t seed = codec.randomized() && !on_device ? load<std::uint64_t>(at) : 0;
  Operand operand = Operand::encoded(codec, dtype_of(*segment.member, hop), segment.count,
                                     at + seed_size(codec), {seed, segment.first});
  operand.seed_in_front = codec.randomized() && on_device;
  return operand;
}

// The size, without padding, of the segment with which `bytes` begin.
std::size_t measure(const Segment& segment, Hop hop, std::span<const std::byte> bytes) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::size_t seed = std::min(seed_size(codec), bytes.size());
  const auto payload =
      measure_payload(codec, dtype_of(*segment.member, hop), segment.count, bytes.subspan(seed));
  if (!payload || round_up(seed + *payload, kAlignment) > bytes.size()) {
    throw DecodeError("a peer sent a chunk that is cut short or damaged");
  }
  return seed + *payload;
}

Operand take_segment(const Segment& segment, Hop hop, std::span<const std::byte>& unread,
                     bool on_device) {
  const std::byte* const at = unread.data();
  unread = unread.subspan(round_up(measure(segment, hop, unread), kAlignment));
  return operand_at(segment, hop, at, on_device);
}

Operand begin_segment(const Segment& segment, Hop hop, std::span<std::byte> room) {
  if (codec_of(*segment.member, hop).randomized()) {
    store(room.data(), segment.member->call.seed(4 * segment.slice.number + static_cast<int>(hop)));
  }
  return operand_at(segment, hop, room.data());
}

void end_segment(const Segment& segment, Hop hop, std::span<std::byte>& room) {
  const std::size_t size = measure(segment, hop, room);
  std::fill(room.data() + size, room.data() + round_up(size, kAlignment), std::byte{0});
  room = room.subspan(round_up(size, kAlignment));
}

bool is_on_host(const Segment& segment) { return segment.member->x.place().on_host(); }

}  // namespace

Slice whole(const Member& member) { return {member.x.count()}; }

Slicing share_of(int share, int shares) {
  return [=](const Member& member) {
    const std::size_t unit = unit_of(member);
    const std::size_t units = ceil_div(member.x.count(), unit);
    const auto start = [&](int number) {
      return std::min(units * number / shares * unit, member.x.count());
    };
    const std::size_t first = start(share);
    return Slice{start(share + 1) - first, first, first, first, share};
  };
}

const Chunk& Cutter::next() {
  chunk_.clear();
  std::size_t used = 0;
  for (; member_ < members_->size(); ++member_, units_cut_ = 0) {
    Member& member = (*members_)[member_];
    if (member.cargo != cargo_) continue;
    const Slice slice = slicing_(member);
    const std::size_t unit = unit_of(member);
    const std::size_t left = ceil_div(slice.count, unit) - units_cut_;

    const Segment sample{&member, slice, 0, unit};
    std::size_t cost = std::max(wire_bound(sample, Hop::kOut), wire_bound(sample, Hop::kBack));
    if (member.two_level) cost = std::max(cost, wire_bound(sample, Hop::kLocal) / kLocalExcess);
    const std::size_t room = chunk_bytes_ - std::min(used, chunk_bytes_);
    const std::size_t fitting = std::max<std::size_t>(room / cost, chunk_.empty() ? 1 : 0);
    const std::size_t taken = std::min(fitting, left);
    if (taken > 0) {
      const std::size_t first = units_cut_ * unit;
      chunk_.push_back({&member, slice, first, std::min(taken * unit, slice.count - first)});
    }
    used += taken * cost;
    units_cut_ += taken;
    if (taken < left) break;
  }
  return chunk_;
}

std::size_t Cutter::chunks_left() const {
  std::size_t count = 0;
  for (Cutter rest = *this; !rest.next().empty();) ++count;
  return count;
}

Outcome process(const Chunk& chunk, const Recipe& recipe, std::span<const Buffer> messages,
                const BufferPool& pool, std::shared_ptr<DeviceBatch>& batch) {
  const bool all_on_device = std::ranges::none_of(chunk, is_on_host);
  std::vector<Buffer> copies;
  if (!all_on_device && std::ranges::any_of(messages, &Buffer::on_device)) {
    messages = copies = downloaded(messages, pool);
  }
  const Buffer result =
      recipe.outgoing ? pool.allocate(wire_bound(chunk, *recipe.outgoing)) : Buffer();
  std::span<std::byte> room(result.data(), result.size());
  std::vector<std::span<const std::byte>> unread;
  unread.reserve(messages.size());
  for (const Buffer& message : messages) unread.push_back(message.bytes());

  std::shared_ptr<DeviceChunk> device;
  std::vector<Operand> inputs;
  for (const Segment& segment : chunk) {
    Member& member = *segment.member;
    const bool on_host = is_on_host(segment);
    if (!on_host && !device) {
      const Place place = member.x.place();
      const bool stays =
          all_on_device && place.device == pool.device && result.size() >= kSmallestCarried;
      device = std::make_shared<DeviceChunk>(place, batch, messages, result, chunk.size(), stays);
    }
    inputs.clear();
    for (int place = 0; place < std::ssize(unread); ++place) {
      const Hop hop = place == recipe.kept_place ? Hop::kKept : recipe.incoming;
      inputs.push_back(take_segment(segment, hop, unread[place], messages[place].on_device()));
      if (!recipe.weights.empty()) inputs.back().weight = recipe.weights[place];
    }
    if (recipe.own_place) {
      inputs.insert(inputs.begin() + *recipe.own_place,
                    Operand::dense(member.x, segment.slice.in_x));
    }

    const Feedback feedback = member.call.feedback().from(segment.slice.in_residual);
    if (member.differential && feedback.before)
      inputs.emplace_back(*feedback.before).weight = recipe.outgoing ? -1 : 1;
    const int divisor = recipe.weights.empty() ? recipe.divisor : simplify_weights(inputs);

    Step step{segment.first, segment.count, inputs, divisor, recipe.combine};
    if (recipe.outgoing) step.encoded = begin_segment(segment, *recipe.outgoing, room);
    if (recipe.outgoing && codec_of(member, *recipe.outgoing).has_feedback()) {
      step.feedback = feedback;
    } else if ((recipe.outgoing || recipe.own_place) && !member.differential) {
      on_host ? carry_over(feedback, segment.first, segment.count)
              : batch->launcher().add_carry_over(feedback, segment.first, segment.count);
    }
    if (recipe.store) {
      step.decoded =
          member.differential ? *feedback.after : Operand::dense(member.out, segment.slice.in_out);
      step.precision = step.decoded->dtype;
      step.check_finite = feedback.after.has_value();
    }
    if (on_host) member.finite &= run(step);
    if (!on_host) device->add(step, member);
    if (recipe.outgoing) end_segment(segment, *recipe.outgoing, room);
  }
  if (std::ranges::any_of(unread, [](auto bytes) { return !bytes.empty(); })) {
    throw DecodeError("a peer sent a chunk that is too long");
  }
  const Buffer message = device ? device->start() : result;
  return {message.first(result.size() - room.size()), std::move(device)};
}

}  // namespace thinwire
