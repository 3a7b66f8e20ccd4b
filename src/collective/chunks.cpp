#include "collective/chunks.h"

#include <algorithm>

#include "core/bytes.h"

namespace thinwire {
namespace {

constexpr std::size_t kAlignment = 8;

const Codec& codec_of(const Member& member, Hop hop) {
  return hop == Hop::kOut ? member.codec : member.reply;
}

std::size_t seed_size(const Codec& codec) { return codec.randomized() ? sizeof(std::uint64_t) : 0; }

std::size_t wire_bound(const Segment& segment, Hop hop) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::size_t payload = payload_bound(codec, segment.member->x.dtype(), segment.count);
  return seed_size(codec) + round_up(payload, kAlignment);
}

std::size_t wire_bound(const Chunk& chunk, Hop hop) {
  std::size_t size = 0;
  for (const Segment& segment : chunk) size += wire_bound(segment, hop);
  return size;
}

// A whole number of blocks of both codecs and the residual, and long enough to take whole words.
std::size_t unit_of(const Member& member) {
  const auto block = [](const Codec& codec) -> std::size_t {
    if (codec.exact()) return codec.packed() ? lossless::kBlock : 1;
    const bool coarse = codec.has_feedback() && codec.feedback()->bits == 8;
    return std::max(codec.format()->block_length(), coarse ? Residual::kBlock : 1);
  };
  return std::max({std::size_t{64}, block(member.codec), block(member.reply)});
}

Operand operand_at(const Segment& segment, Hop hop, const std::byte* at) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::uint64_t seed = codec.randomized() ? load<std::uint64_t>(at) : 0;
  return Operand::encoded(codec, segment.member->x.dtype(), segment.count, at + seed_size(codec),
                          {seed, segment.first});
}

// The size, without padding, of the segment with which `bytes` begin.
std::size_t measure(const Segment& segment, Hop hop, std::span<const std::byte> bytes) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::size_t seed = std::min(seed_size(codec), bytes.size());
  const auto payload =
      measure_payload(codec, segment.member->x.dtype(), segment.count, bytes.subspan(seed));
  if (!payload || round_up(seed + *payload, kAlignment) > bytes.size()) {
    throw DecodeError("a peer sent a chunk that is cut short or damaged");
  }
  return seed + *payload;
}

Operand take_segment(const Segment& segment, Hop hop, std::span<const std::byte>& unread) {
  const std::byte* const at = unread.data();
  unread = unread.subspan(round_up(measure(segment, hop, unread), kAlignment));
  return operand_at(segment, hop, at);
}

Operand begin_segment(const Segment& segment, Hop hop, std::span<std::byte> room) {
  if (codec_of(*segment.member, hop).randomized()) {
    store(room.data(), segment.member->call.seed(static_cast<int>(hop)));
  }
  return operand_at(segment, hop, room.data());
}

void end_segment(const Segment& segment, Hop hop, std::span<std::byte>& room) {
  const std::size_t size = measure(segment, hop, room);
  std::fill(room.data() + size, room.data() + round_up(size, kAlignment), std::byte{0});
  room = room.subspan(round_up(size, kAlignment));
}

}  // namespace

const Chunk& Cutter::next() {
  chunk_.clear();
  std::size_t used = 0;
  for (; member_ < members_->size(); ++member_, units_cut_ = 0) {
    Member& member = (*members_)[member_];
    const std::size_t unit = unit_of(member);
    const std::size_t units = ceil_div(member.x.count(), unit);
    const std::size_t begin = units * share_ / shares_ + units_cut_;
    const std::size_t end = units * (share_ + 1) / shares_;

    const Segment sample{&member, 0, unit};
    const std::size_t cost =
        std::max(wire_bound(sample, Hop::kOut), wire_bound(sample, Hop::kBack));
    const std::size_t room = chunk_bytes_ - std::min(used, chunk_bytes_);
    const std::size_t fitting = std::max<std::size_t>(room / cost, chunk_.empty() ? 1 : 0);
    const std::size_t taken = std::min(fitting, end - begin);
    if (taken > 0) {
      const std::size_t first = begin * unit;
      chunk_.push_back({&member, first, std::min(taken * unit, member.x.count() - first)});
    }
    used += taken * cost;
    units_cut_ += taken;
    if (begin + taken < end) break;
  }
  return chunk_;
}

std::size_t Cutter::chunks_left() const {
  std::size_t count = 0;
  for (Cutter rest = *this; !rest.next().empty();) ++count;
  return count;
}

Buffer process(const Chunk& chunk, const Recipe& recipe, std::span<const Buffer> messages,
               const BufferPool& pool) {
  const Buffer result =
      recipe.outgoing ? pool.allocate(wire_bound(chunk, *recipe.outgoing)) : Buffer();
  std::span<std::byte> room(result.data(), result.size());
  std::vector<std::span<const std::byte>> unread;
  unread.reserve(messages.size());
  for (const Buffer& message : messages) unread.push_back(message.bytes());

  std::vector<Operand> inputs;
  for (const Segment& segment : chunk) {
    Member& member = *segment.member;
    inputs.clear();
    for (auto& bytes : unread) inputs.push_back(take_segment(segment, recipe.incoming, bytes));
    if (recipe.own_place) {
      inputs.insert(inputs.begin() + *recipe.own_place, Operand::dense(member.x));
    }

    Step step{segment.first, segment.count, inputs, recipe.divisor};
    if (recipe.outgoing) {
      step.encoded = begin_segment(segment, *recipe.outgoing, room);
      if (codec_of(member, *recipe.outgoing).has_feedback()) {
        step.feedback = member.call.feedback();
      } else {
        carry_over(member.call.feedback(), segment.first, segment.count);
      }
    }
    if (recipe.slot) {
      step.decoded = Operand::dense(member.out, *recipe.slot * member.x.count());
      step.precision = member.out.dtype();
      step.check_finite = member.call.feedback().after.has_value();
    }
    member.finite &= run(step);
    if (recipe.outgoing) end_segment(segment, *recipe.outgoing, room);
  }
  if (std::ranges::any_of(unread, [](auto bytes) { return !bytes.empty(); })) {
    throw DecodeError("a peer sent a chunk that is too long");
  }
  return result.first(result.size() - room.size());
}

}  // namespace thinwire
