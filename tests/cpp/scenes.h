#pragma once

// Every operation of a fixed group, each as a small job in simulated time. The fault tests break
// these jobs at each frame, and the fuzzer garbles their frames.

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "support.h"
#include "tap.h"

namespace thinwire::test {

/// One rank's program. It has a thread so that it can block, but runs only while nothing else does.
class Actor {
 public:
  explicit Actor(Group& group) : group(group) {}

  /// Sleeps, while the others and the clock go on.
  void wait(const Future& future);
  std::function<void(const Future&)> waiter() {
    return [this](const Future& future) { wait(future); };
  }

  StateDict state() const;
  void load(const StateDict& state);

  Group& group;
  Floats x;
  Floats out;
  std::vector<Group> halves;  ///< Closing one would block, out of turn.
  std::optional<Gossip> gossip;
  std::optional<Window> window;
  bool has_p = false;
  std::optional<ParameterStore> store;
  std::string file;  ///< The same for all.

  /// Of the last `Job::play`.
  std::exception_ptr error;
  std::optional<Duration> ended;

 private:
  friend class Job;

  void pass_turn(bool to_actor);

  std::jthread thread_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool actors_turn_ = false;
  std::optional<Future> awaited_;
};

enum class Pattern : std::uint8_t {
  kGroup,
  kTwoLevels,
  kGossip,
  kWindow,
  kPushSum,
  kSyncStore,   ///< Every rank serves.
  kAsyncStore,  ///< The last rank serves, and is no worker.
};

struct Scene {
  const char* name;
  Pattern pattern;
  std::function<void(Actor&)> act;
  std::int64_t rows = 24;  ///< Of each tensor, for each rank of the group.
};

const std::vector<Scene>& scenes();
const Scene& scene_named(std::string_view name);

class Job : public Simulation {
 public:
  static constexpr std::int64_t kColumns = 16;

  /// Sets the pattern up. The seed picks the size, the values and the delays.
  Job(const Scene& scene, unsigned seed);
  ~Job();

  /// Has every actor play its part to the end. It aborts if one has not after ten minutes.
  void play() { play(scene_.act); }
  void play(const std::function<void(Actor&)>& act);

  void kill(int rank) { network.kill(rank); }
  void freeze(int rank) { network.freeze(rank); }

  const std::shared_ptr<Tap::Watcher> watcher;
  std::deque<Actor> actors;

 private:
  Job(const Scene& scene, unsigned seed, const std::shared_ptr<Tap::Watcher>& watcher);

  void set_up(Actor& actor) const;

  const Scene& scene_;
  ScratchFile file_;
  std::optional<Future> served_;
};

}  // namespace thinwire::test
