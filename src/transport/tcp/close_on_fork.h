#pragma once

// Keeps this process's sockets out of its child processes.

#include <fcntl.h>
#include <linux/sockios.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace thinwire::tcp {

/// Makes `descriptor` close when this process, or a child, executes another program.
inline void set_close_on_exec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

/// The sockets that a forked child closes at once. If a data loader's workers kept them open, the
/// peers of this process would not notice its death.
class CloseOnFork {
 public:
  static CloseOnFork& sockets() {
    static auto* const all = new CloseOnFork;
    return *all;
  }

  void add(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.insert(descriptor);
  }
  void remove(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.erase(descriptor);
  }

  /// The bytes, over all these sockets, that the kernel holds because no peer has acknowledged
  /// them.
  std::size_t unacknowledged_bytes() {
    const std::lock_guard lock(mutex_);
    std::size_t total = 0;
    for (const int descriptor : descriptors_) {
      if (int queued = 0; ::ioctl(descriptor, SIOCOUTQ, &queued) == 0) total += queued;
    }
    return total;
  }

 private:
  CloseOnFork() {
    pthread_atfork([] { sockets().mutex_.lock(); }, [] { sockets().mutex_.unlock(); },
                   [] { sockets().close_all(); });
  }

  // Runs in the child after a fork.
  void close_all() {
    for (const int descriptor : std::exchange(descriptors_, {})) ::close(descriptor);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace thinwire::tcp
