#pragma once

#include <cstdlib>
#include <ostream>

#include "tap.h"

namespace thinwire::test {

enum class Blow : std::uint8_t { kDrop, kKill, kFreeze };
inline constexpr Blow kBlows[] = {Blow::kDrop, Blow::kKill, Blow::kFreeze};

inline const char* name_of(Blow blow) {
  return blow == Blow::kDrop ? "drop" : blow == Blow::kKill ? "kill" : "freeze";
}

/// Each seed gives other sizes, values and delays.
inline unsigned seed_count() {
  const char* const given = std::getenv("THINWIRE_FAULT_SEEDS");
  return given != nullptr ? std::stoul(given) : 1;
}

/// A fault that befalls whoever is sending or receiving a frame, once so many have passed.
struct Strike {
  /// `world` has `watcher`, `loop`, `kill` and `freeze`.
  template <class World>
  void aim_at(World& world) {
    *world.watcher = [this, &world, left = passages](const Tap::Passage& passage) mutable {
      if (left-- != 0) return;
      victim = passage.tap.owner();
      time = world.loop->now();
      if (blow == Blow::kDrop) return passage.tap.cut(far_end = passage.peer);
      passage.tap.mute();
      world.loop->post([&] { blow == Blow::kKill ? world.kill(victim) : world.freeze(victim); });
    };
  }

  bool landed() const { return victim >= 0; }
  bool took(int peer) const { return peer == victim && blow != Blow::kDrop; }

  friend std::ostream& operator<<(std::ostream& out, const Strike& strike) {
    return out << name_of(strike.blow) << " at " << strike.victim << " after " << strike.passages
               << " passages";
  }

  Blow blow;
  int passages;
  int victim = -1;
  int far_end = -1;  ///< Of the connection that was dropped.
  Duration time{};
};

}  // namespace thinwire::test
