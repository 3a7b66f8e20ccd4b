#pragma once

// Tracing of asynchronous operations, for use inside the library.

#include <optional>
#include <string_view>

#include "thinwire/core/trace.h"

namespace thinwire::trace {

/// Starts a trace if `THINWIRE_TRACE` is set and this process has not had a trace yet.
void start_from_environment(int rank);

/// Records the spans of one operation, in a lane that no other operation uses until this one ends.
/// An activity is created on the caller's thread and then used on the event loop. It does nothing
/// if tracing is off.
class Activity {
 public:
  /// Records a span inside the operation's execution, for as long as this object lives.
  class [[nodiscard]] Step {
   public:
    Step(Activity& activity, const char* name);
    ~Step();
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;

   private:
    Activity& activity_;
    const char* name_;
    std::int64_t begin_ = 0;
  };

  Activity() = default;
  /// Begins the operation's "enqueue" span. If `lane` is empty, `name` is also the lane's name.
  Activity(std::string_view name, const std::string& lane);
  Activity(Activity&&) = default;
  Activity& operator=(Activity&&) = default;
  ~Activity();

  /// Whether the operation is being traced.
  explicit operator bool() const { return lane_ != nullptr; }

  /// Begins the "execute" span, which lasts until the activity is destroyed.
  void begin_execution();
  /// Begins a span in which the operation waits. The next `Step`, or the operation's end, ends it.
  void stall(const char* name = "wait");
  /// Says whether the operation has bytes waiting to be sent. That time shows as a "wire" span.
  void set_sending(bool sending);

 private:
  void end_stall();

  std::string name_;
  std::shared_ptr<Lane> lane_;
  int caller_thread_ = 0;
  // Times are nanoseconds on the steady clock. An empty time means that the span is not open.
  std::int64_t enqueued_at_ = 0;
  std::optional<std::int64_t> executing_since_;
  std::optional<std::int64_t> sending_since_;
  std::optional<std::int64_t> stalled_since_;
  const char* stall_name_ = nullptr;
};

}  // namespace thinwire::trace
