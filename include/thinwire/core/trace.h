#pragma once

// A timeline of this process, in Chrome's trace-event format. Any thread may use it.

#include <cstdint>
#include <memory>
#include <string>

namespace thinwire::trace {

/// Records into `<prefix><rank>.json`, in place of any earlier trace. The first group of a process
/// does this by itself if `THINWIRE_TRACE` holds a prefix.
void start(const std::string& prefix, int rank);
/// Writes the spans that have ended. The file is then valid JSON, as it is after `stop` or exit.
void flush();
void stop();
bool enabled();

class Lane;

/// A stretch of time on the calling thread. With tracing off, it does nothing.
class Span {
 public:
  explicit Span(std::string name, const std::string& lane = "user");
  ~Span() { close(); }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

  /// Only the first call counts.
  void close();

 private:
  std::string name_;
  std::shared_ptr<Lane> lane_;
  int thread_ = 0;
  std::int64_t begin_ = 0;
};

}  // namespace thinwire::trace
