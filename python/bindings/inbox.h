#pragma once

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace thinwire::python {

/// Work for Python. An event loop must never wait for the GIL, so a Python thread comes for it.
template <class Item>
class Inbox {
 public:
  void add(Item item) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(item));
    changed_.notify_all();
  }

  /// Sleeps until there are some. Empty once closed.
  std::vector<Item> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !waiting_.empty(); });
    return closed_ ? std::vector<Item>() : std::exchange(waiting_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 protected:
  std::mutex mutex_;
  bool closed_ = false;

 private:
  std::condition_variable changed_;
  std::vector<Item> waiting_;
};

}  // namespace thinwire::python
