#pragma once

// What the plans are built from.

#include <set>

#include "collective/chunks.h"
#include "collective/plans.h"

namespace thinwire {

void check_rank(const PlanContext& context, int rank);
/// `out`, if there is one, is like `x`, and the result can be written.
void check_in_place(const Request& part);
/// `out` has `count` values of the dtype of `x`, and can be written.
void check_output(const Request& part, std::size_t count);
/// Whether `part` is the values of `all` from number `first` on, in plain memory.
bool lies_at(const TensorView& part, const TensorView& all, std::size_t first);

/// The slices that belong to a rank.
using Ownership = std::function<Slicing(int rank)>;

/// Gives `route` a turn for each chunk, in which it applies `recipe`. If that encodes nothing, the
/// leg passes on the message that it got.
Leg leg_over(Cutter cutter, Leg route, Recipe recipe);

class Planner {
 public:
  struct Extras {
    std::optional<std::size_t> residual_count;  ///< By default, that of `x`. With 0 there is none.
    std::optional<Shape> shape;                 ///< To describe it by, if that of `x` may differ.
    /// For "lowrank". A reduction takes the first axis for the rows, and the others all but the
    /// last.
    bool reduces = false;
    bool sums = true;  ///< Unless it takes a minimum or maximum, for which there is no kernel.
    std::size_t pieces = 1;  ///< How many matrices `shape` is cut into.
  };

  Planner(const PlanContext& context, const std::string& title, float loss_scale = 1);

  Member& add(Request part, const Extras& extras);
  /// Says which members the following stages are for.
  void carry(Cargo cargo) { cargo_ = cargo; }
  Operation& operation() { return *operation_; }
  Plan finish() { return std::move(operation_); }

  /// All ranks, without the ones given.
  std::vector<int> ranks_but(std::initializer_list<int> left_out) const;

  void stage(Leg route, const Recipe& recipe, Slicing slicing = whole);

  /// Brings each rank's slices together on that rank. `route` and `recipe` say what happens to the
  /// result, and `recipe.divisor` is 1 or the group's size.
  void reduce_to_owners(const Ownership& ownership, Leg route, Recipe recipe);
  /// Where an owner sends its slices, for `spread_from_owners`. It must also store them itself.
  Leg to_everyone() const;
  /// Stores what the other owners send in the codec of `hop`.
  void spread_from_owners(const Ownership& ownership, Hop hop);
  /// Combines all ranks' values by `recipe`, and stores the result on every rank.
  void all_reduce(Recipe recipe);

 private:
  void fit_low_rank(Request& part, const Extras& extras) const;
  bool should_gather() const;
  Leg leg(Leg route, const Recipe& recipe, Slicing slicing);
  /// A stage with `make(owner)` for the rank at place `local_rank` of each host.
  void for_each_host(int local_rank, const std::function<Leg(int owner)>& make);
  std::vector<int> host_mates() const;
  std::vector<int> counterparts() const;

  const PlanContext& context_;
  const Layout& layout_;
  float loss_scale_;
  Cargo cargo_ = Cargo::kValues;
  std::set<std::string> keys_;
  Plan operation_ = std::make_unique<Operation>();
};

}  // namespace thinwire
