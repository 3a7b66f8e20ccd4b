// A send is a label and then chunks, all on one lane. The label tells the receiver how to read
// them.

#include "collective/factored.h"
#include "collective/on_device.h"
#include "core/require.h"
#include "core/serialize.h"

namespace thinwire {
namespace {

struct Label {
  static Label read(const Buffer& message) {
    ByteReader reader(message.bytes(), "label of a send");
    Label label{std::string(reader.get_text()), std::string(reader.get_text())};
    try {
      label.codec = Codec(reader.get_text());
    } catch (const std::invalid_argument& error) {
      reader.fail(error.what());
    }
    label.chunk_bytes = reader.get<std::uint64_t>();
    return label;
  }

  Buffer write(const BufferPool& pool) const {
    return pool.copy(serialize(tensor, key, codec.name(), chunk_bytes));
  }

  std::string text() const {
    return printable(key.empty() ? tensor : cat(tensor, " under key '", key, "'"));
  }

  std::string tensor;
  std::string key;
  Codec codec;
  std::uint64_t chunk_bytes = 0;
};

void check_peer(const PlanContext& context, int peer) {
  check_rank(context, peer);
  require(peer != context.rank, "a rank cannot send to itself");
}

// Returns the stage that turns them into the member's values.
Stage expect_factors(Operation& operation, Member& member) {
  const std::size_t columns = member.codec.low_rank()->columns;
  if (columns == 0 || member.x.count() % columns != 0 ||
      member.codec.for_matrix(member.x.count()).exact()) {
    throw DecodeError("invalid label of a send: its factors do not fit its tensor");
  }
  member.cargo = Cargo::kMatrix;
  Shipping shipping;
  shipping.add(operation, member, {}, {{0, member.x.count()}});
  return shipping.unpacking();
}

}  // namespace

Plan plan_send(const PlanContext& context, Request part, int dst, float loss_scale, Lane lane) {
  check_peer(context, dst);
  require(!part.out, "send has no output");
  Label label{describe(part.x.dtype(), part.x.shape()), part.key, {}, context.chunk_bytes};
  if (!part.key.empty())
    part.key += cat(" to ", dst);  // What one rank is owed must not go to another.
  Planner plan(context, cat("send to rank ", dst), loss_scale);
  Member& member = plan.add(std::move(part), {});
  member.writes = false;
  label.codec = member.codec;
  Operation& operation = plan.operation();
  operation.track = Track::sends_to(dst);
  Shipping shipping;
  if (member.cargo == Cargo::kMatrix)
    shipping.add(operation, member, {{&member, {0, member.x.count()}}}, {});
  const auto tell = [label](auto /*messages*/, const BufferPool& pool) {
    return label.write(pool);
  };
  operation.stages.push_back({{{.to = {dst}, .out = lane, .turns = 1, .run = tell}}});
  plan.stage({.to = {dst}, .out = lane}, {.own_place = 0, .outgoing = Hop::kOut});
  return shipping.wrap(plan.finish());
}

Plan plan_recv(const PlanContext& context, Request part, int src, Lane lane) {
  check_peer(context, src);
  part.x.check_writable();
  const Label expected{describe(part.x.dtype(), part.x.shape()), part.key};
  auto plan = std::make_unique<Operation>();
  Operation& operation = *plan;
  operation.description = cat("recv from rank ", src, "\n", expected.text());
  operation.key = part.key;
  operation.track = Track::receives_from(src);
  operation.members.emplace_back(std::move(part), Streams(), StreamCall::Options());  // Stateless.
  if (const TensorView& out = operation.members[0].x; !out.place().on_host())
    DeviceWork::for_tensor(operation, out);

  const Leg route{.from = {src}, .in = lane, .turns = 1};
  // The label says what the stages after the first do.
  operation.stages = {{{route}}, {{route}}, computing({}), computing({})};
  operation.stages[0].legs[0].run = [&operation, expected, route, rank = context.rank](
                                        std::span<const Buffer> messages, auto& /*pool*/) {
    const Label label = Label::read(messages[0]);
    if (label.tensor != expected.tensor || (!expected.key.empty() && label.key != expected.key)) {
      throw MismatchError(cat("ranks disagree: rank ", route.from[0], " sent ", label.text(),
                              ", but rank ", rank, " called recv for ", expected.text()));
    }
    Member& member = operation.members[0];
    member.codec = member.reply = label.codec.for_dtype(member.x.dtype());
    if (operation.device) {
      operation.device->stage(member, !gpu::has_kernels(member.x.dtype(), member.codec),
                              /*reads=*/false);
      operation.stages[3] = computing(operation.device->take_deliveries());
    }
    if (member.codec.low_rank() != nullptr) operation.stages[2] = expect_factors(operation, member);
    operation.stages[1].legs[0] =
        leg_over({operation.members, whole, label.chunk_bytes}, route, {.store = true});
    return Buffer();
  };
  return plan;
}

}  // namespace thinwire
