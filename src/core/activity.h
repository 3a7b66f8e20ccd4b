#pragma once

#include <optional>
#include <string_view>

#include "thinwire/core/trace.h"

namespace thinwire::trace {

/// Starts the trace that the environment asks for, if this process has had none.
void start_from_environment(int rank);

/// The spans of one operation, in a lane that is its own until it ends. It is made on the caller's
/// thread, and used on the event loop. With tracing off, it does nothing.
class Activity {
 public:
  /// A span inside the execution, for as long as this lives.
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
  /// Without a `lane`, the name serves.
  Activity(std::string_view name, const std::string& lane);
  Activity(Activity&&) = default;
  Activity& operator=(Activity&&) = default;
  ~Activity();

  explicit operator bool() const { return lane_ != nullptr; }

  void begin_execution();
  /// It has nothing to do, until the next step or its end.
  void stall(const char* name = "wait");
  /// Whether it has bytes that have yet to leave.
  void set_sending(bool sending);

 private:
  void end_stall();

  std::string name_;
  std::shared_ptr<Lane> lane_;
  int caller_ = 0;
  std::int64_t enqueued_ = 0;
  std::optional<std::int64_t> executing_;
  std::optional<std::int64_t> sending_;
  std::optional<std::int64_t> stalled_;
  const char* stall_name_ = nullptr;
};

}  // namespace thinwire::trace
