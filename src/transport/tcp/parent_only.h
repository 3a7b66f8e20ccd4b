#pragma once

#include <fcntl.h>
#include <linux/sockios.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <utility>

namespace thinwire::tcp {

/// Closes `descriptor` in any program that this process executes.
inline void keep_from_children(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

/// The sockets that a forked child closes. If a data loader's workers kept them, its peers
/// would not see it die.
class ParentOnly {
 public:
  static ParentOnly& sockets() {
    static auto* const all = new ParentOnly;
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

  /// What the kernel still holds for the peers of all these sockets.
  std::size_t unacknowledged_bytes() {
    const std::lock_guard lock(mutex_);
    std::size_t total = 0;
    for (const int descriptor : descriptors_) {
      if (int queued = 0; ::ioctl(descriptor, SIOCOUTQ, &queued) == 0) total += queued;
    }
    return total;
  }

 private:
  ParentOnly() {
    pthread_atfork([] { sockets().mutex_.lock(); }, [] { sockets().mutex_.unlock(); },
                   [] { sockets().close_all(); });
  }

  void close_all() {
    for (const int descriptor : std::exchange(descriptors_, {})) ::close(descriptor);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace thinwire::tcp
