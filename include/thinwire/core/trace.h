#pragma once

// Records a timeline of this process in Chrome's trace-event format. Any thread may call these
// functions.

#include <cstdint>
#include <memory>
#include <string>

namespace thinwire::trace {

/// Starts recording into the file `<prefix><rank>.json`, and ends any earlier trace. The first
/// group of a process starts a trace automatically if `THINWIRE_TRACE` holds a prefix.
/// @throws std::invalid_argument if the file cannot be written.
void start(const std::string& prefix, int rank);
/// Writes out the spans that have ended. The file is then valid JSON, as it is after `stop` or
/// exit.
void flush();
/// Stops recording and closes the file. Does nothing if tracing is off.
void stop();
/// Returns whether a trace is being recorded.
bool enabled();

class Lane;

/// Records an interval on the calling thread, from construction until `close` or destruction. Does
/// nothing if tracing is off.
class Span {
 public:
  /// Begins a span.
  /// @param name The span's label in the timeline.
  /// @param lane The name of the group of rows in which a trace viewer shows the span.
  explicit Span(std::string name, const std::string& lane = "user");
  ~Span() { close(); }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

  /// Ends the span. Later calls do nothing.
  void close();

 private:
  std::string name_;
  std::shared_ptr<Lane> lane_;
  int thread_ = 0;
  std::int64_t begin_ = 0;  ///< Nanoseconds on the steady clock.
};

}  // namespace thinwire::trace
