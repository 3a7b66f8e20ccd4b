#include "collective/factored.h"

#include "codec/tile_math.h"
#include "thinwire/core/threads.h"

namespace thinwire {
namespace {

using low_rank::Factors;
using low_rank::Pass;
using low_rank::Passes;
using low_rank::PowerStep;

// In multiply-adds: some tens of milliseconds.
constexpr std::size_t kCostOfTurn = std::size_t{1} << 31;

// The passes keep `owner` alive.
void append(Passes& all, Passes more, const std::shared_ptr<const void>& owner) {
  for (Pass& pass : more) {
    pass.owner = owner;
    all.push_back(std::move(pass));
  }
}

// It has no state beyond this operation.
Member& add_stand_in(Operation& operation, TensorView x, std::optional<TensorView> out, Cargo cargo,
                     const Codec& codec = {}) {
  const auto stream = StreamCall::Options::of(codec, x.count(), 1, -1);
  Request request({.x = std::move(x), .codec = codec, .out = std::move(out)}, 0);
  Member& member = operation.members.emplace_back(std::move(request), Streams(), stream);
  member.cargo = cargo;
  return member;
}

TensorView view_of(std::vector<std::byte>& bytes) {
  return {bytes.data(), DType::kUInt8, {std::ssize(bytes)}};
}

}  // namespace

Stage computing(Passes passes, const char* activity) {
  struct Turn {
    std::size_t pass;
    std::size_t first;
    std::size_t end;
  };
  std::vector<Turn> turns;
  for (std::size_t number = 0; number < passes.size(); ++number) {
    const Pass& pass = passes[number];
    const std::size_t step =
        std::max<std::size_t>(kCostOfTurn / (pass.cost + 1), 1) * num_threads();
    for (std::size_t first = 0; first < pass.tasks; first += step) {
      turns.push_back({number, first, std::min(first + step, pass.tasks)});
    }
  }
  Leg leg{.turns = turns.size(), .activity = activity};
  leg.run = [passes = std::move(passes), turns = std::move(turns), next = std::size_t{0}](
                auto /*messages*/, auto& /*pool*/) mutable {
    const Turn& turn = turns[next++];
    passes[turn.pass].run(turn.first, turn.end);
    return Buffer();
  };
  return {.legs = {std::move(leg)}, .fence = true};
}

Member& Shipping::add(Operation& operation, Member& original, const std::vector<Piece>& outgoing,
                      const std::vector<Range>& incoming) {
  struct Parcels {
    std::deque<PowerStep> steps;
    std::vector<std::byte> sent;
    std::vector<std::byte> received;
    std::shared_ptr<const Factors> factors;  // Of the piece that is being unpacked.
  };
  const Codec& codec = original.codec;
  const auto place = [&](std::vector<Range>& places, Range values) {
    const std::size_t end = places.empty() ? 0 : places.back().first + places.back().count;
    places.push_back({end, Factors::payload_size(codec, values.count)});
    return end + places.back().count;
  };
  const auto parcels = std::make_shared<Parcels>();
  Member::Payloads places;
  for (const Piece& piece : outgoing) parcels->sent.resize(place(places.sent, piece.values));
  for (const Range& values : incoming) parcels->received.resize(place(places.received, values));

  for (std::size_t i = 0; i < outgoing.size(); ++i) {
    const auto& [owner, values] = outgoing[i];
    PowerStep& step =
        parcels->steps.emplace_back(original.x, values.first, values.count, codec, owner->call);
    append(packing_, step.encode(&parcels->sent[places.sent[i].first]), parcels);
  }
  for (std::size_t i = 0; i < incoming.size(); ++i) {
    const auto [first, count] = incoming[i];
    const auto read = [&factors = parcels->factors, codec, count = count,
                       payload = &parcels->received[places.received[i].first]] {
      factors = std::make_shared<Factors>(Factors::read(codec, count, payload));
    };
    const low_rank::Destination to{
        original.out, low_rank::Rounding::of_receiver(original.out.dtype()), 0, count, first};
    append(unpacking_, {Pass::single(read), expansion(&parcels->factors, codec, to)}, parcels);
  }
  Member& stand_in =
      add_stand_in(operation, view_of(outgoing.empty() ? parcels->received : parcels->sent),
                   view_of(parcels->received), Cargo::kValues);
  stand_in.payloads = std::move(places);
  return stand_in;
}

Plan Shipping::wrap(Plan operation) const {
  std::vector<Stage>& stages = operation->stages;
  if (!packing_.empty()) stages.insert(stages.begin(), packing());
  if (!unpacking_.empty()) stages.push_back(unpacking());
  return operation;
}

struct FactorReduction::Matrix {
  Matrix(Member& member, int ranks, bool mean)
      : member(member),
        step(member.x, 0, member.x.count(), member.codec, member.call),
        ranks(ranks),
        mean(mean) {}

  bool quantized() const { return member.codec.low_rank()->quantized(); }

  // Once the step has the sum of all ranks' Q.
  void conclude() {
    for (std::size_t k = 0; mean && k < step.qt().rows(); ++k)
      tile_math::finish_sum(step.qt().row(k), ranks);
    result = std::make_shared<Factors>(step.pt(), step.qt());
    // Each rank deducts what it has contributed. Deducting the common result would leave residuals
    // of the same sum, but they would drift apart without bound, and only an exact sum cancels
    // that.
    for (std::size_t k = 0; quantized() && k < own_qt.rows(); ++k) {
      const auto* lost = reinterpret_cast<const float*>(right->call.feedback().after->bytes);
      tile_math::subtract(own_qt.row(k), own_qt.row(k).data(), lost + k * own_qt.columns(),
                          /*stream=*/false);
    }
    step.conclude({std::make_shared<Factors>(step.pt(), own_qt)});
  }

  Member& member;
  PowerStep step;
  int ranks;
  bool mean;
  const Member* right = nullptr;
  low_rank::Matrix own_qt{0, 0};
  std::shared_ptr<const Factors> result;
};

FactorReduction::FactorReduction(Planner& plan, const PlanContext& context, ReduceOp op)
    : plan_(plan) {
  Operation& operation = plan.operation();
  for (Member& member : operation.members) {
    if (member.cargo != Cargo::kMatrix) continue;
    matrices_.push_back(std::make_shared<Matrix>(member, context.size, op == ReduceOp::kMean));
  }
  if (matrices_.empty()) return;
  operation.description.insert(operation.description.find('\n'),
                               cat(" from seed ", context.streams.seed()));

  Passes passes;
  for (const auto& matrix : matrices_) {
    const std::string& format = matrix->member.codec.low_rank()->factors;
    add_stand_in(operation, matrix->step.pt().view(), {}, Cargo::kLeftFactor,
                 matrix->quantized() ? format : "none");
    matrix->right = &add_stand_in(operation, matrix->step.qt().view(), {}, Cargo::kRightFactor,
                                  matrix->quantized() ? format + "+ef" : "none");
    append(passes, matrix->step.find_p(), matrix);
  }
  operation.stages.push_back(computing(std::move(passes)));
}

void FactorReduction::finish(const Wanted& wanted) {
  if (matrices_.empty()) return;
  Passes finding_q;
  Passes expanding;
  for (const auto& shared : matrices_) {
    Matrix* const matrix = shared.get();
    append(finding_q, matrix->step.find_q(), shared);
    finding_q.push_back(Pass::single([matrix] { matrix->own_qt = matrix->step.qt(); }));

    const Member& member = matrix->member;
    const Range range = wanted(member);
    const low_rank::Destination to{member.out, {member.out.dtype()}, range.first, range.count};
    append(expanding,
           {Pass::single([matrix] { matrix->conclude(); }),
            expansion(&matrix->result, member.codec, to)},
           shared);
  }
  std::vector<Stage>& stages = plan_.operation().stages;
  plan_.carry(Cargo::kLeftFactor);
  plan_.all_reduce({.store = true});
  stages.push_back(computing(std::move(finding_q)));
  plan_.carry(Cargo::kRightFactor);
  plan_.all_reduce({.store = true});
  stages.push_back(computing(std::move(expanding)));
}

}  // namespace thinwire
