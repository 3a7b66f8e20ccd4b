#pragma once

// Hands work from an event loop to a Python thread.

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace thinwire::python {

/// A blocking queue. An event loop must never wait for the GIL, so it adds its work for Python
/// here, and a Python thread takes the work.
template <class Item>
class WorkQueue {
 public:
  void add(Item item) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(item));
    changed_.notify_all();
  }

  /// Waits until there are items, and takes them all. Returns no items once the queue is closed.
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
