#pragma once

#include <condition_variable>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace thinwire::trace {

/// Nanoseconds on the steady clock.
std::int64_t now();

/// Turns spans into JSON, which a thread of its own writes out. docs/formats.md has the layout.
class File {
 public:
  /// Stands for the link, beside the real threads.
  inline static const std::thread::id kWire{};

  /// Throws `std::invalid_argument` if it cannot be written.
  File(const std::string& path, int rank);
  ~File() { close(); }

  /// Both count from 1, in the order of first appearance.
  int lane(const std::string& name);
  int thread(std::thread::id id, std::string_view name);
  /// A span is added whole, so none is ever left open.
  void add(std::string_view name, int lane, int thread, std::int64_t begin, std::int64_t end);

  void flush();
  /// Later spans are dropped.
  void close();

 private:
  void describe(std::string_view what, int lane, int thread, const std::string& name);

  std::mutex writing_;  // Taken before `mutex_`.
  std::FILE* file_;

  std::mutex mutex_;
  std::condition_variable closing_;
  bool closed_ = false;
  std::string unwritten_;
  std::map<std::string, int> lanes_;
  std::map<std::thread::id, int> threads_;
  std::map<int, std::string> thread_names_;
  std::set<std::pair<int, int>> named_;
  std::thread writer_;
};

}  // namespace thinwire::trace
