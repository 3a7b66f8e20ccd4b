#pragma once

// Injects a dropped connection, a killed peer or a frozen peer at a chosen frame of a simulation.

#include <cstdlib>
#include <ostream>

#include "frame_interceptor.h"

namespace thinwire::test {

enum class FaultKind : std::uint8_t { kDrop, kKill, kFreeze };
inline constexpr FaultKind kFaultKinds[] = {FaultKind::kDrop, FaultKind::kKill, FaultKind::kFreeze};

inline const char* name_of(FaultKind kind) {
  return kind == FaultKind::kDrop ? "drop" : kind == FaultKind::kKill ? "kill" : "freeze";
}

/// Returns how many seeds the fault tests run. Each seed gives different sizes, values and delays.
inline unsigned seed_count() {
  const char* const value = std::getenv("THINWIRE_FAULT_SEEDS");
  return value != nullptr ? std::stoul(value) : 1;
}

/// A fault that lets `frames_before` frames pass, and then hits the peer that sends or receives the
/// next frame. Each frame counts once as it is sent and once as it is received.
struct InjectedFault {
  /// Sets the job's frame hook. `job` must have `frame_hook`, `loop`, `kill` and `freeze`.
  template <class Job>
  void install_in(Job& job) {
    *job.frame_hook = [this, &job,
                       frames_left = frames_before](const FrameInterceptor::Event& event) mutable {
      if (frames_left-- != 0) return;
      victim = event.interceptor.owner();
      time = job.loop->now();
      if (kind == FaultKind::kDrop)
        return event.interceptor.drop_connection(dropped_peer = event.peer);
      event.interceptor.mute();
      job.loop->post([&] { kind == FaultKind::kKill ? job.kill(victim) : job.freeze(victim); });
    };
  }

  bool has_fired() const { return victim >= 0; }
  /// Returns whether the fault killed or froze `peer`.
  bool has_stopped(int peer) const { return peer == victim && kind != FaultKind::kDrop; }

  friend std::ostream& operator<<(std::ostream& out, const InjectedFault& fault) {
    return out << name_of(fault.kind) << " at " << fault.victim << " after " << fault.frames_before
               << " frames";
  }

  FaultKind kind;
  int frames_before;
  int victim = -1;        ///< The peer that the fault hit, or -1 until it fires.
  int dropped_peer = -1;  ///< The other end of the dropped connection.
  Duration time{};        ///< When the fault fired.
};

}  // namespace thinwire::test
