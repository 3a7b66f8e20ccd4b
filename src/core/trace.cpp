#include "thinwire/core/trace.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <utility>

#include "core/activity.h"
#include "core/text.h"
#include "core/trace_file.h"

namespace thinwire::trace {

// A named group of rows in the timeline, which Chrome's format calls a process. Spans of one lane
// and thread must nest. So while a lane is in use, other users of the same name get a numbered
// lane, such as "name (2)".
class Lane {
 public:
  Lane(std::shared_ptr<File> file, const std::string& name, std::thread::id owner)
      : owner(owner), file_(std::move(file)), number_(file_->lane(name)) {}

  // These return the thread's number in the trace file, and name the thread at its first use.
  int caller_thread() const { return file_->thread(std::this_thread::get_id(), "caller"); }
  int loop_thread() const { return file_->thread(std::this_thread::get_id(), "communication"); }
  int wire_thread() const { return file_->thread(File::kWireThread, "wire"); }
  void end_span(std::string_view name, int thread, std::int64_t begin) const {
    file_->add(name, number_, thread, begin, now());
  }

  /// The thread whose further spans may share this lane, if any.
  const std::thread::id owner;

 private:
  std::shared_ptr<File> file_;
  int number_;
};

namespace {

// The tracing state of the process.
struct Recorder {
  std::mutex mutex;
  std::shared_ptr<File> file;
  std::map<std::string, std::weak_ptr<Lane>> lanes;
  bool ever_started = false;
};

std::atomic<bool> recording = false;

// The recorder is never destroyed, as an operation may still be running when main returns.
Recorder*& recorder() {
  static Recorder* instance = [] {
    std::atexit(stop);
    pthread_atfork(nullptr, nullptr, [] {  // The parent keeps the file and its writer.
      recording = false;
      recorder() = new Recorder;
    });
    return new Recorder;
  }();
  return instance;
}

// Returns the first lane of this name that is free or belongs to `owner`, or null if tracing is
// off.
std::shared_ptr<Lane> acquire_lane(const std::string& name, std::thread::id owner) {
  if (!recording) return nullptr;
  auto& [mutex, file, lanes, ever_started] = *recorder();
  const std::lock_guard lock(mutex);
  for (int copy = 1; file; ++copy) {
    const std::string label = copy == 1 ? name : cat(name, " (", copy, ")");
    auto lane = lanes[label].lock();
    if (!lane) lanes[label] = lane = std::make_shared<Lane>(file, label, owner);
    if (lane.use_count() == 1 || (owner != std::thread::id() && lane->owner == owner)) return lane;
  }
  return nullptr;
}

// Closes the current file, and opens a new one if there is a `prefix`. The caller holds the mutex.
void replace_file(Recorder& state, const std::optional<std::string>& prefix, int rank) {
  recording = false;
  if (const auto previous = std::exchange(state.file, nullptr)) previous->close();
  state.lanes.clear();
  if (!prefix) return;
  state.file = std::make_shared<File>(cat(*prefix, rank, ".json"), rank);
  state.ever_started = recording = true;
}

}  // namespace

void start(const std::string& prefix, int rank) {
  const std::lock_guard lock(recorder()->mutex);
  replace_file(*recorder(), prefix, rank);
}

void start_from_environment(int rank) {
  const auto prefix = environment("THINWIRE_TRACE");
  if (!prefix) return;
  // The first group may be a subgroup, so the launcher's global rank takes precedence.
  const auto global_rank = parse_integer(environment("RANK").value_or(""));
  const std::lock_guard lock(recorder()->mutex);
  if (!recorder()->ever_started) replace_file(*recorder(), prefix, global_rank.value_or(rank));
}

void flush() {
  const std::lock_guard lock(recorder()->mutex);
  if (recorder()->file) recorder()->file->flush();
}

void stop() {
  const std::lock_guard lock(recorder()->mutex);
  replace_file(*recorder(), std::nullopt, 0);
}

bool enabled() { return recording; }

Span::Span(std::string name, const std::string& lane)
    : name_(std::move(name)), lane_(acquire_lane(lane, std::this_thread::get_id())) {
  if (!lane_) return;
  thread_ = lane_->caller_thread();
  begin_ = now();
}

void Span::close() {
  if (const auto lane = std::exchange(lane_, nullptr); lane && recording)
    lane->end_span(name_, thread_, begin_);
}

Activity::Activity(std::string_view name, const std::string& lane) {
  if (!recording) return;
  name_ = name;
  lane_ = acquire_lane(lane.empty() ? name_ : lane, {});
  if (!lane_) return;
  caller_thread_ = lane_->caller_thread();
  enqueued_at_ = now();
}

Activity::~Activity() {
  if (!lane_) return;
  end_stall();
  set_sending(false);
  if (executing_since_)
    lane_->end_span("execute " + name_, lane_->loop_thread(), *executing_since_);
  lane_->end_span("enqueue " + name_, caller_thread_, enqueued_at_);
}

void Activity::begin_execution() {
  if (lane_) executing_since_ = now();
}

void Activity::stall(const char* name) {
  if (!lane_ || stalled_since_) return;
  stalled_since_ = now();
  stall_name_ = name;
}

void Activity::end_stall() {
  if (const auto begin = std::exchange(stalled_since_, {}))
    lane_->end_span(stall_name_, lane_->loop_thread(), *begin);
}

void Activity::set_sending(bool sending) {
  if (!lane_ || sending == sending_since_.has_value()) return;
  if (!sending) lane_->end_span("wire", lane_->wire_thread(), *sending_since_);
  sending_since_ = sending ? std::optional(now()) : std::nullopt;
}

Activity::Step::Step(Activity& activity, const char* name) : activity_(activity), name_(name) {
  if (!activity) return;
  activity.end_stall();
  begin_ = now();
}

Activity::Step::~Step() {
  if (activity_) activity_.lane_->end_span(name_, activity_.lane_->loop_thread(), begin_);
}

}  // namespace thinwire::trace
