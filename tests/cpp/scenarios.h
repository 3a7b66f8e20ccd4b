#pragma once

// One test scenario for each operation of a fixed group, run as a small job in simulated time. The
// fault tests inject a fault at each frame of these jobs, and the fuzzer corrupts their frames.

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "frame_interceptor.h"
#include "support.h"

namespace thinwire::test {

/// One rank's data and the thread that runs its program. The thread lets the program block, but
/// only one worker or the event loop runs at any time.
class Worker {
 public:
  explicit Worker(Group& group) : group(group) {}

  /// Blocks until `future` completes. Meanwhile the other workers and the event loop run.
  void wait(const Future& future);
  std::function<void(const Future&)> waiter() {
    return [this](const Future& future) { wait(future); };
  }

  /// Returns the state of the store or the window, or else that of the group and the gossip.
  StateDict state() const;
  void load(const StateDict& state);

  Group& group;
  Floats x;
  Floats out;
  /// The results of `split`. They are kept because closing a group would block the worker's thread
  /// without handing control back.
  std::vector<Group> subgroups;
  std::optional<Gossip> gossip;
  std::optional<Window> window;
  bool is_push_sum = false;
  std::optional<ParameterStore> store;
  std::string file;  ///< The checkpoint's path, which is the same for all workers.

  /// The outcome of the last `ScenarioJob::run_on_workers`.
  std::exception_ptr error;
  std::optional<Duration> end_time;

 private:
  friend class ScenarioJob;

  /// Passes control to the worker's thread or back to the job's, and blocks until control returns.
  /// A worker that has ended does not block.
  void hand_over(bool to_worker);

  std::jthread thread_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool worker_running_ = false;
  std::optional<Future> awaited_;
};

/// The communication pattern that a job sets up before its scenario runs.
enum class Pattern : std::uint8_t {
  kGroup,
  kTwoLevels,
  kGossip,
  kWindow,
  kPushSum,
  kSyncStore,   ///< Every rank is both a worker and a server.
  kAsyncStore,  ///< The last rank is a dedicated server.
};

/// One operation under test. Every worker runs `program`.
struct Scenario {
  const char* name;
  Pattern pattern;
  std::function<void(Worker&)> program;
  std::int64_t rows = 24;  ///< Each tensor has this many rows for each rank of the group.
};

const std::vector<Scenario>& scenarios();
const Scenario& find_scenario(std::string_view name);

/// A simulated job that runs one scenario, and passes every frame to `frame_hook`.
class ScenarioJob : public Simulation {
 public:
  static constexpr std::int64_t kColumns = 16;

  /// Sets up the scenario's pattern. The seed picks the group size, the values and the delays.
  ScenarioJob(const Scenario& scenario, unsigned seed);
  ~ScenarioJob();

  /// Runs the program on every worker until all have ended. Aborts the process if that takes more
  /// than ten simulated minutes.
  void run_scenario() { run_on_workers(scenario_.program); }
  void run_on_workers(const std::function<void(Worker&)>& program);

  void kill(int rank) { network.kill(rank); }
  void freeze(int rank) { network.freeze(rank); }

  const std::shared_ptr<FrameInterceptor::Hook> frame_hook;
  std::deque<Worker> workers;

 private:
  ScenarioJob(const Scenario& scenario, unsigned seed,
              const std::shared_ptr<FrameInterceptor::Hook>& frame_hook);

  void set_up(Worker& worker) const;

  const Scenario& scenario_;
  ScratchFile file_;
  std::optional<Future> served_;
};

}  // namespace thinwire::test
