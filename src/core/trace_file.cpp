#include "core/trace_file.h"

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "core/text.h"

namespace thinwire::trace {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kArrayEnd = "\n]\n";

std::string quote(std::string_view text) {
  using nlohmann::json;
  return json(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false,
                         json::error_handler_t::replace);
}

// Formats nanoseconds as microseconds with exactly three decimals.
std::string microseconds(std::int64_t time) {
  return cat(time / 1000, ".", cat(1000 + time % 1000).substr(1));
}

}  // namespace

std::int64_t now() { return Duration(std::chrono::steady_clock::now().time_since_epoch()).count(); }

File::File(const std::string& path, int rank)
    : file_(std::fopen(checked_path(path).c_str(), "we")) {
  if (file_ == nullptr)
    throw std::invalid_argument(
        cat("cannot write the trace ", printable(path), ": ", std::strerror(errno)));
  const Duration wall_time = std::chrono::system_clock::now().time_since_epoch();
  unwritten_ = cat("[\n", R"({"name":"thinwire","ph":"M","pid":0,"tid":0,"args":{"version":1,)",
                   R"("rank":)", rank, R"(,"started":)", wall_time.count() / 1000,
                   R"(,"clock_offset":)", (wall_time.count() - now()) / 1000, "}}");
  flush();
  writer_ = std::thread([this] {
    std::unique_lock lock(mutex_);
    while (!close_requested_.wait_for(lock, 500ms, [this] { return closed_; })) {
      lock.unlock();
      flush();
      lock.lock();
    }
  });
}

int File::lane(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = lanes_.emplace(name, lanes_.size() + 1);
  if (added) add_metadata("process_name", entry->second, 0, quote(name));
  return entry->second;
}

int File::thread(std::thread::id id, std::string_view name) {
  const std::lock_guard lock(mutex_);
  const int number = threads_.emplace(id, threads_.size() + 1).first->second;
  thread_names_.emplace(number, name);
  return number;
}

void File::add_metadata(std::string_view what, int lane, int thread, const std::string& name) {
  unwritten_ += cat(",\n", R"({"name":")", what, R"(","ph":"M","pid":)", lane, R"(,"tid":)", thread,
                    R"(,"args":{"name":)", name, "}}");
}

void File::add(std::string_view name, int lane, int thread, std::int64_t begin, std::int64_t end) {
  const std::string common_fields =
      cat(",\n", R"({"name":)", quote(name), R"(,"pid":)", lane, R"(,"tid":)", thread, R"(,"ph":)");
  const std::string events = cat(common_fields, R"("B","ts":)", microseconds(begin), "}",  //
                                 common_fields, R"("E","ts":)", microseconds(end), "}");
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  if (named_threads_.emplace(lane, thread).second)
    add_metadata("thread_name", lane, thread, quote(thread_names_[thread]));
  unwritten_ += events;
}

// Every flush closes the JSON array, so the file is always valid. The next flush overwrites the
// closing bracket.
void File::flush() {
  const std::lock_guard file_lock(file_mutex_);
  std::unique_lock lock(mutex_);
  std::string text = std::exchange(unwritten_, {});
  lock.unlock();
  if (file_ == nullptr || text.empty()) return;
  text += kArrayEnd;
  std::fwrite(text.data(), 1, text.size(), file_);
  std::fseek(file_, -std::ssize(kArrayEnd), SEEK_CUR);  // Seeking also flushes.
}

void File::close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  lock.unlock();
  close_requested_.notify_all();
  writer_.join();
  flush();
  const std::lock_guard file_lock(file_mutex_);
  std::fclose(std::exchange(file_, nullptr));
}

}  // namespace thinwire::trace
