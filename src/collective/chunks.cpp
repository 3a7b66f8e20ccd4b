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

std::size_t wire_size(const Segment& segment, Hop hop) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::size_t payload = payload_size(codec, segment.member->x.dtype(), segment.count);
  return seed_size(codec) + round_up(payload, kAlignment);
}

std::size_t wire_size(const Chunk& chunk, Hop hop) {
  std::size_t size = 0;
  for (const Segment& segment : chunk) size += wire_size(segment, hop);
  return size;
}

// A whole number of blocks of both codecs, and long enough to take whole words.
std::size_t unit_of(const Member& member) {
  const auto block = [](const Codec& codec) {
    return codec.exact() ? 1 : codec.format()->block_length();
  };
  return std::max({std::size_t{64}, block(member.codec), block(member.reply)});
}

Operand read_segment(const Segment& segment, Hop hop, const std::byte* at) {
  const Codec& codec = codec_of(*segment.member, hop);
  const std::uint64_t seed = codec.randomized() ? load<std::uint64_t>(at) : 0;
  return Operand::encoded(codec, segment.member->x.dtype(), at + seed_size(codec),
                          {seed, segment.first});
}

Operand begin_segment(const Segment& segment, Hop hop, std::byte* at) {
  store<std::uint64_t>(at + wire_size(segment, hop) - kAlignment, 0);  // The padding.
  if (codec_of(*segment.member, hop).randomized()) {
    store(at, segment.member->call.seed(static_cast<int>(hop)));
  }
  return read_segment(segment, hop, at);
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
    const std::size_t cost = std::max(wire_size(sample, Hop::kOut), wire_size(sample, Hop::kBack));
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
  const std::size_t expected = wire_size(chunk, recipe.incoming);
  for (const Buffer& message : messages) {
    if (message.size() == expected) continue;
    throw DecodeError(cat("a peer sent a chunk of ", message.size(), " bytes, not ", expected));
  }
  Buffer result = recipe.outgoing ? pool.allocate(wire_size(chunk, *recipe.outgoing)) : Buffer();

  std::vector<Operand> inputs;
  std::size_t read = 0;
  std::size_t written = 0;
  for (const Segment& segment : chunk) {
    Member& member = *segment.member;
    inputs.clear();
    for (const Buffer& message : messages) {
      inputs.push_back(read_segment(segment, recipe.incoming, message.data() + read));
    }
    read += wire_size(segment, recipe.incoming);
    if (recipe.own_place)
      inputs.insert(inputs.begin() + *recipe.own_place, Operand::dense(member.x));

    Step step{segment.first, segment.count, inputs, recipe.divisor};
    if (recipe.outgoing) {
      step.encoded = begin_segment(segment, *recipe.outgoing, result.data() + written);
      written += wire_size(segment, *recipe.outgoing);
      if (codec_of(member, *recipe.outgoing).has_feedback()) {
        step.feedback = member.call.feedback();
      } else {
        member.call.keep(segment.first, segment.count);
      }
    }
    if (recipe.slot) {
      step.decoded = Operand::dense(member.out, *recipe.slot * member.x.count());
      step.precision = member.out.dtype();
      step.check_finite = member.call.feedback().after != nullptr;
    }
    member.finite &= run(step);
  }
  return result;
}

}  // namespace thinwire
