#pragma once

// How "lowrank" takes part in operations. Its tensors stay where they are, and small members that
// stand in for them travel by the usual plans, between stages that only compute.

#include <functional>

#include "codec/low_rank/power_step.h"
#include "collective/planner.h"

namespace thinwire {

/// A fence that runs the passes in turns short enough for
/// heartbeats to pass between them.
Stage computing(low_rank::Passes passes, const char* activity = "compute");

/// For operations that only move values: each piece of a matrix goes as the codec's payload.
class Shipping {
 public:
  struct Piece {
    Member* owner;  ///< Whose stream it belongs to.
    Range values;
  };

  /// Adds a member of bytes, whose `x` has the payloads of `outgoing`, and whose `out` gets those
  /// for the `incoming` ranges of the original's.
  Member& add(Operation& operation, Member& original, const std::vector<Piece>& outgoing,
              const std::vector<Range>& incoming);

  Stage packing() const { return computing(packing_, "encode"); }
  Stage unpacking() const { return computing(unpacking_, "decode"); }
  /// Puts packing and unpacking around the stages that the operation has.
  Plan wrap(Plan operation) const;

 private:
  low_rank::Passes packing_;
  low_rank::Passes unpacking_;
};

/// PowerSGD's two reductions, over all of an operation's low-rank members at once.
class FactorReduction {
 public:
  /// Which values of a member's result this rank gets.
  using Wanted = std::function<Range(const Member&)>;

  /// Plans what must come before the stages of the other members.
  FactorReduction(Planner& plan, const PlanContext& context, ReduceOp op);
  /// Plans the rest, after them.
  void finish(const Wanted& wanted);

 private:
  struct Matrix;

  Planner& plan_;
  std::vector<std::shared_ptr<Matrix>> matrices_;
};

}  // namespace thinwire
