#pragma once

// The file that a trace is recorded into.

#include <condition_variable>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace thinwire::trace {

/// Returns nanoseconds on the steady clock.
std::int64_t now();

/// Formats spans as JSON, which a background thread writes out. docs/formats.md has the layout.
class File {
 public:
  /// The id of a pseudo-thread, whose spans show when bytes are being sent.
  inline static const std::thread::id kWireThread{};

  /// Throws `std::invalid_argument` if the file cannot be written.
  File(const std::string& path, int rank);
  ~File() { close(); }

  /// These return the number of a lane or thread. Numbers count from 1, in order of first use.
  int lane(const std::string& name);
  int thread(std::thread::id id, std::string_view name);
  /// Adds a span that has ended, so the file never holds an open span. Times are from `now`.
  void add(std::string_view name, int lane, int thread, std::int64_t begin, std::int64_t end);

  void flush();
  /// Writes out everything and closes the file. Spans that are added later are dropped.
  void close();

 private:
  /// Adds a metadata event that names a lane or a thread. `name` is already quoted as JSON.
  void add_metadata(std::string_view what, int lane, int thread, const std::string& name);

  std::mutex file_mutex_;  // Guards `file_`. Lock it before `mutex_`.
  std::FILE* file_;

  std::mutex mutex_;  // Guards the members below.
  std::condition_variable close_requested_;
  bool closed_ = false;
  std::string unwritten_;  // Events that the next `flush` writes.
  std::map<std::string, int> lanes_;
  std::map<std::thread::id, int> threads_;
  std::map<int, std::string> thread_names_;
  // The pairs of lane and thread that already have a "thread_name" event.
  std::set<std::pair<int, int>> named_threads_;
  std::thread writer_;
};

}  // namespace thinwire::trace
