#include "collective/planner.h"

#include <stdexcept>

#include "collective/on_device.h"
#include "core/require.h"
#include "core/text.h"

namespace thinwire {
namespace {

constexpr std::size_t kMaxKeyLength = 1024;
// Up to this many bytes sent, a second trip costs more than sending everything to everyone.
constexpr std::size_t kGatherBytes = 32768;

// Each value is encoded on one hop at most, so one residual serves them all.
std::optional<FeedbackOptions> feedback_of(const Request& part) {
  std::optional<FeedbackOptions> feedback;
  for (const Codec* codec : {&part.codec, &part.reply, &part.local}) {
    require(!feedback || !codec->has_feedback() || codec->feedback() == feedback,
            "a tensor's codecs share one residual: give them the same +ef options");
    if (codec->has_feedback()) feedback = codec->feedback();
  }
  return feedback;
}

}  // namespace

Request::Request(Part part, std::size_t position, const ReduceOptions& options)
    : x(std::move(part.x)), out(std::move(part.out)), key(std::move(part.key)) {
  const TensorInfo info{x.dtype(), x.shape(), key, position, part.role};
  const auto use = [&](const Policy& policy) { return policy.use(info).for_dtype(x.dtype()); };
  codec = use(part.codec);
  reply = options.reply_codec ? use(*options.reply_codec) : codec;
  local = use(options.local_codec);
}

void check_rank(const PlanContext& context, int rank) {
  if (rank >= 0 && rank < context.size) return;
  throw std::invalid_argument(cat("there is no rank ", rank, " in a group of ", context.size));
}

void check_in_place(const Request& part) {
  if (!part.out) return part.x.check_writable();
  if (part.out->dtype() != part.x.dtype() || part.out->shape() != part.x.shape()) {
    throw std::invalid_argument(cat("out is ", describe(part.out->dtype(), part.out->shape()),
                                    ", and the input is ",
                                    describe(part.x.dtype(), part.x.shape())));
  }
  part.out->check_writable();
  require(part.out->aliases(part.x) || !part.out->overlaps(part.x),
          "out must be the input itself, or lie wholly apart from it in memory");
}

void check_output(const Request& part, std::size_t count) {
  require(part.out.has_value(), "this operation needs an out");
  if (part.out->dtype() != part.x.dtype() || part.out->count() != count) {
    throw std::invalid_argument(cat("out is ", describe(part.out->dtype(), part.out->shape()),
                                    ", and must hold ", count, " values of ",
                                    dtype_name(part.x.dtype())));
  }
  part.out->check_writable();
}

bool lies_at(const TensorView& part, const TensorView& all, std::size_t first) {
  return part.contiguous() && all.contiguous() &&
         part.data() == all.data() + first * item_size(all.dtype());
}

Leg leg_over(Cutter cutter, Leg route, Recipe recipe) {
  route.turns = cutter.chunks_left();
  route.activity = !recipe.outgoing     ? "decode"
                   : route.from.empty() ? "encode"
                                        : "decode and encode";
  const bool relays = !recipe.outgoing && !route.from.empty() && !route.to.empty();
  route.run = [cutter = std::move(cutter), recipe, relays, batch = std::shared_ptr<DeviceBatch>()](
                  std::span<const Buffer> messages, const BufferPool& pool) mutable {
    Outcome outcome = process(cutter.next(), recipe, messages, pool, batch);
    if (relays) outcome.message = messages.front();
    return outcome;
  };
  return route;
}

Planner::Planner(const PlanContext& context, const std::string& title, float loss_scale)
    : context_(context), layout_(*context.layout), loss_scale_(loss_scale) {
  Codec().scaled(loss_scale);  // Checks it.
  operation_->description = title + context.settings;
}

// All ranks come to the same choice, even where their own pieces differ in size.
void Planner::fit_low_rank(Request& part, const Extras& extras) const {
  require(part.reply == part.codec && part.local.low_rank() == nullptr,
          "lowrank is a whole reduction, not one hop of it: pass it as codec, with no other "
          "reply_codec, and quantise its factors as in 'lowrank:factors=int8'");
  require(!part.key.empty(), "lowrank keeps state for each tensor: name this one with a key");
  const Shape& shape = extras.shape ? *extras.shape : part.x.shape();
  const std::size_t count = count_of(shape);
  const bool empty = shape.empty() || count == 0;
  const std::size_t row = empty ? 1 : count / shape.front();
  const Codec asked = part.codec.with_columns(extras.reduces || empty ? row : shape.back());
  const std::size_t columns = asked.low_rank()->columns;
  asked.for_matrix(count);  // Checks the columns.

  const bool keeps_rows = !extras.shape || row % columns == 0;
  const bool warm =
      !StreamCall::next_codec(context_.streams, part.key, asked, part.x.count()).exact();
  // A reduction makes two trips, which a small saving would not repay.
  const std::size_t saving = extras.reduces ? 2 : 1;
  part.codec = part.reply =
      keeps_rows && warm ? asked.for_matrix(count / columns / extras.pieces * columns, saving)
                         : Codec();
  if (!part.codec.exact()) part.local = Codec();
}

Member& Planner::add(Request part, const Extras& extras) {
  auto feedback = feedback_of(part);
  require(part.key.size() <= kMaxKeyLength, "a key has at most 1024 bytes");
  const bool low_rank = part.codec.low_rank() || part.reply.low_rank() || part.local.low_rank();
  if (low_rank) fit_low_rank(part, extras);
  require(!feedback || !part.key.empty(),
          "a codec with feedback keeps a residual for each tensor: name this one with a key");
  require(!(feedback || low_rank) || keys_.insert(part.key).second,
          "two tensors have the same key");

  std::string& text = operation_->description;
  text += cat("\n", describe(part.x.dtype(), extras.shape.value_or(part.x.shape())), " with codec ",
              part.codec.name());
  if (part.reply != part.codec) text += cat(" and reply codec ", part.reply.name());
  if (!part.local.exact() || part.local.packed())
    text += cat(" and local codec ", part.local.name());
  if (!part.key.empty()) text += cat(" under key '", printable(part.key, kMaxKeyLength), "'");
  require(text.size() <= Frame::kMaxSize, "there are too many tensors for one operation");

  if (!layout_.two_level()) part.local = Codec();
  if (context_.size == 1) part.codec = part.reply = Codec();  // Nothing travels, or need be lost.
  feedback = extras.residual_count == 0U ? std::nullopt : feedback_of(part);
  for (Codec* codec : {&part.codec, &part.reply, &part.local}) *codec = codec->scaled(loss_scale_);

  const int device = part.x.place().device;
  const auto has_kernels = [&](const Codec& codec) {
    return gpu::has_kernels(part.x.dtype(), codec);
  };
  const bool on_host = device < 0 || !extras.sums || !has_kernels(part.codec) ||
                       !has_kernels(part.reply) || !has_kernels(part.local);
  StreamCall::Options stream{extras.residual_count.value_or(part.x.count()), feedback, loss_scale_,
                             0, on_host ? -1 : device};
  if (part.codec.low_rank() != nullptr && extras.residual_count != 0U) {
    stream = StreamCall::Options::of(part.codec, part.x.count(), loss_scale_, stream.device);
  }
  if (operation_->members.empty()) operation_->key = part.key;
  Member& member = operation_->members.emplace_back(std::move(part), context_.streams, stream);
  DeviceWork::admit(*operation_, member, on_host);
  return member;
}

std::vector<int> Planner::ranks_but(std::initializer_list<int> left_out) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < context_.size; ++rank) {
    if (std::ranges::find(left_out, rank) == left_out.end()) ranks.push_back(rank);
  }
  return ranks;
}

Leg Planner::leg(Leg route, const Recipe& recipe, Slicing slicing) {
  for (Lane* lane : {&route.in, &route.out}) {
    if (cargo_ == Cargo::kRightFactor)
      *lane = *lane == kResults ? kSecondResults : kSecondContributions;
  }
  return leg_over({operation_->members, std::move(slicing), context_.chunk_bytes, cargo_},
                  std::move(route), recipe);
}

void Planner::stage(Leg route, const Recipe& recipe, Slicing slicing) {
  operation_->stages.push_back({{leg(std::move(route), recipe, std::move(slicing))}});
}

// Each host begins with its neighbour, so that they do not all send to the same one at once.
void Planner::for_each_host(int local_rank, const std::function<Leg(int)>& make) {
  Stage stage;
  const int hosts = layout_.host_count();
  for (int distance = 1; distance <= hosts; ++distance) {
    const int host = (layout_.host_of(context_.rank) + distance) % hosts;
    stage.legs.push_back(make(layout_.ranks_on(host)[local_rank]));
  }
  operation_->stages.push_back(std::move(stage));
}

std::vector<int> Planner::host_mates() const {
  std::vector<int> ranks = layout_.ranks_on(layout_.host_of(context_.rank));
  std::erase(ranks, context_.rank);
  return ranks;
}

// The ranks that have this one's place on their hosts, itself included.
std::vector<int> Planner::counterparts() const {
  std::vector<int> ranks(layout_.host_count());
  for (int host = 0; host < layout_.host_count(); ++host) {
    ranks[host] = layout_.ranks_on(host)[layout_.local_rank(context_.rank)];
  }
  return ranks;
}

void Planner::reduce_to_owners(const Ownership& ownership, Leg route, Recipe recipe) {
  const int rank = context_.rank;
  if (!layout_.two_level()) {
    for (int distance = 1; distance < context_.size; ++distance) {
      const int owner = (rank + distance) % context_.size;  // So that all do not start on one.
      stage({.to = {owner}}, {.own_place = 0, .outgoing = Hop::kOut}, ownership(owner));
    }
    route.from = ranks_but({rank});
    recipe.own_place = rank;
    return stage(std::move(route), recipe, ownership(rank));
  }

  for (Member& member : operation_->members) member.two_level |= member.cargo == cargo_;
  // Each rank combines its host's values for its counterparts. Sending a host mate the slices of
  // all of its counterparts in turn is ZeRO++'s swizzle, with no copy.
  for (const int mate : host_mates()) {
    for_each_host(layout_.local_rank(mate), [&](int owner) {
      return leg({.to = {mate}}, {.own_place = 0, .outgoing = Hop::kLocal}, ownership(owner));
    });
  }
  // A mean is divided on the way, so that fp16 cannot overflow between the hosts.
  const int hosts = recipe.divisor == 1 ? 1 : layout_.host_count();
  for_each_host(layout_.local_rank(rank), [&](int owner) {
    const Recipe inside{.incoming = Hop::kLocal,
                        .own_place = layout_.local_rank(rank),
                        .combine = recipe.combine,
                        .divisor = recipe.divisor / hosts,
                        .outgoing = owner == rank ? Hop::kKept : Hop::kOut};
    return leg({.from = host_mates(), .to = {owner}}, inside, ownership(owner));
  });
  route.from = counterparts();
  recipe.kept_place = layout_.host_of(rank);
  recipe.divisor = hosts;
  stage(std::move(route), recipe, ownership(rank));
}

Leg Planner::to_everyone() const {
  // With two levels it goes to itself too, and then on to its host mates with all the rest.
  return {.to = layout_.two_level() ? counterparts() : ranks_but({context_.rank}), .out = kResults};
}

void Planner::spread_from_owners(const Ownership& ownership, Hop hop) {
  const Recipe store{.incoming = hop, .store = true};
  if (!layout_.two_level()) {
    for (const int owner : ranks_but({context_.rank})) {
      stage({.from = {owner}, .in = kResults}, store, ownership(owner));
    }
    return;
  }
  for_each_host(layout_.local_rank(context_.rank), [&](int owner) {
    const Leg relay{.from = {owner}, .in = kResults, .to = host_mates(), .out = kResults};
    return leg(relay, store, ownership(owner));
  });
  for (const int mate : host_mates()) {
    for_each_host(layout_.local_rank(mate), [&](int owner) {
      return leg({.from = {mate}, .in = kResults}, store, ownership(owner));
    });
  }
}

// A result must not change with the tensors that share its operation. So a lossy tensor's plan
// depends on the group alone, and exact ones have a choice only where both plans add in rank order.
bool Planner::should_gather() const {
  const int size = context_.size;
  std::size_t bytes = 0;
  for (const Member& member : operation_->members) {
    if (member.cargo != cargo_) continue;
    const bool exact = member.codec.exact() && member.reply.exact();
    if (size <= 2 ? member.codec != member.reply : !exact) return false;
    bytes += member.x.size_bytes();
  }
  return size <= 2 || (!layout_.two_level() && bytes <= kGatherBytes / (size - 1));
}

void Planner::all_reduce(Recipe recipe) {
  if (should_gather()) {
    // Everyone combines everyone's bytes, its own included: one trip and one lossy step.
    stage({.to = ranks_but({})}, {.own_place = 0, .outgoing = Hop::kOut});
    return stage({.from = ranks_but({})}, recipe);
  }
  // Each rank reduces one share, and takes its own result from the bytes that it sends back.
  const Ownership shares = [this](int rank) { return share_of(rank, context_.size); };
  recipe.outgoing = Hop::kBack;
  reduce_to_owners(shares, to_everyone(), recipe);
  spread_from_owners(shares, Hop::kBack);
}

}  // namespace thinwire
