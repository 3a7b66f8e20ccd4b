#include "thinwire/core/trace.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <utility>

#include "core/activity.h"
#include "core/text.h"
#include "core/trace_file.h"

namespace thinwire::trace {

// Spans of one lane and thread must nest. So while a name is in use, others who want it get a lane
// beside it.
class Lane {
 public:
  Lane(std::shared_ptr<File> file, const std::string& name, std::thread::id sharer)
      : sharer(sharer), file_(std::move(file)), number_(file_->lane(name)) {}

  int caller() const { return file_->thread(std::this_thread::get_id(), "caller"); }
  int loop() const { return file_->thread(std::this_thread::get_id(), "communication"); }
  int wire() const { return file_->thread(File::kWire, "wire"); }
  void end(std::string_view name, int thread, std::int64_t begin) const {
    file_->add(name, number_, thread, begin, now());
  }

  const std::thread::id sharer;  ///< The thread whose own spans may nest in it, if any.

 private:
  std::shared_ptr<File> file_;
  int number_;
};

namespace {

struct Recorder {
  std::mutex mutex;
  std::shared_ptr<File> file;
  std::map<std::string, std::weak_ptr<Lane>> lanes;
  bool ever_started = false;
};

std::atomic<bool> recording = false;

// Never destroyed: an operation may still be running when main returns.
Recorder*& recorder() {
  static Recorder* instance = [] {
    std::atexit(stop);
    pthread_atfork(nullptr, nullptr, [] {  // The file and its thread are the parent's.
      recording = false;
      recorder() = new Recorder;
    });
    return new Recorder;
  }();
  return instance;
}

std::shared_ptr<Lane> take_lane(const std::string& name, std::thread::id sharer) {
  if (!recording) return nullptr;
  auto& [mutex, file, lanes, ever_started] = *recorder();
  const std::lock_guard lock(mutex);
  for (int copy = 1; file; ++copy) {
    const std::string label = copy == 1 ? name : cat(name, " (", copy, ")");
    auto lane = lanes[label].lock();
    if (!lane) lanes[label] = lane = std::make_shared<Lane>(file, label, sharer);
    if (lane.use_count() == 1 || (sharer != std::thread::id() && lane->sharer == sharer))
      return lane;
  }
  return nullptr;
}

// With the lock held.
void replace_file(Recorder& state, const std::optional<std::string>& prefix, int rank) {
  recording = false;
  if (const auto last = std::exchange(state.file, nullptr)) last->close();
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
  // The first group may be only a part of the job.
  const auto in_job = parse_integer(environment("RANK").value_or(""));
  const std::lock_guard lock(recorder()->mutex);
  if (!recorder()->ever_started) replace_file(*recorder(), prefix, in_job.value_or(rank));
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
    : name_(std::move(name)), lane_(take_lane(lane, std::this_thread::get_id())) {
  if (!lane_) return;
  thread_ = lane_->caller();
  begin_ = now();
}

void Span::close() {
  if (const auto lane = std::exchange(lane_, nullptr); lane && recording)
    lane->end(name_, thread_, begin_);
}

Activity::Activity(std::string_view name, const std::string& lane) {
  if (!recording) return;
  name_ = name;
  lane_ = take_lane(lane.empty() ? name_ : lane, {});
  if (!lane_) return;
  caller_ = lane_->caller();
  enqueued_ = now();
}

Activity::~Activity() {
  if (!lane_) return;
  end_stall();
  set_sending(false);
  if (executing_) lane_->end("execute " + name_, lane_->loop(), *executing_);
  lane_->end("enqueue " + name_, caller_, enqueued_);
}

void Activity::begin_execution() {
  if (lane_) executing_ = now();
}

void Activity::stall(const char* name) {
  if (!lane_ || stalled_) return;
  stalled_ = now();
  stall_name_ = name;
}

void Activity::end_stall() {
  if (const auto begin = std::exchange(stalled_, {}))
    lane_->end(stall_name_, lane_->loop(), *begin);
}

void Activity::set_sending(bool sending) {
  if (!lane_ || sending == sending_.has_value()) return;
  if (!sending) lane_->end("wire", lane_->wire(), *sending_);
  sending_ = sending ? std::optional(now()) : std::nullopt;
}

Activity::Step::Step(Activity& activity, const char* name) : activity_(activity), name_(name) {
  if (!activity) return;
  activity.end_stall();
  begin_ = now();
}

Activity::Step::~Step() {
  if (activity_) activity_.lane_->end(name_, activity_.lane_->loop(), begin_);
}

}  // namespace thinwire::trace
