#include "core/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/require.h"
#include "core/text.h"
#include "thinwire/core/threads.h"

namespace thinwire {
namespace {

using Task = std::function<void(std::size_t)>;

constexpr int kMaxThreads = 1024;

int default_threads() {
  constexpr long long kEnoughToSaturateMemory = 8;
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const auto ranks = parse_integer(environment("LOCAL_WORLD_SIZE").value_or("")).value_or(1);
  return static_cast<int>(std::clamp(cores / std::max(ranks, 1LL), 1LL, kEnoughToSaturateMemory));
}

std::atomic<int>& thread_limit() {
  static std::atomic<int> limit = default_threads();
  return limit;
}

class Pool {
 public:
  /// Never destroyed, as its threads sleep until the process ends. A forked child, which has none
  /// of them, starts again with an empty pool.
  static Pool& instance() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  bool try_run(std::size_t count, std::size_t helpers, const Task& task) {
    std::unique_lock lock(mutex_);
    if (task_ != nullptr) return false;
    for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
    task_ = &task;
    count_ = count;
    next_ = 0;
    seats_ = helpers;
    lock.unlock();
    work_.notify_all();
    drain();
    lock.lock();
    seats_ = 0;  // A helper that has not woken up by now is not waited for.
    idle_.wait(lock, [this] { return working_ == 0; });
    task_ = nullptr;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return true;
  }

 private:
  void drain() {
    try {
      for (std::size_t index = 0; (index = next_++) < count_;) (*task_)(index);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
      next_ = count_;
    }
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "thinwire-pool");
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [this] { return seats_ > 0; });
      --seats_;
      ++working_;
      lock.unlock();
      drain();
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable idle_;
  std::size_t threads_ = 0;
  std::size_t seats_ = 0;
  std::size_t working_ = 0;
  const Task* task_ = nullptr;
  std::exception_ptr error_;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
};

}  // namespace

int num_threads() { return thread_limit(); }

void set_num_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads,
          cat("threads must be from 1 to ", kMaxThreads, ", not ", threads));
  thread_limit() = threads;
}

void parallel_for(std::size_t count, const Task& task) {
  const std::size_t threads = std::min<std::size_t>(count, num_threads());
  if (threads > 1 && Pool::instance().try_run(count, threads - 1, task)) return;
  for (std::size_t index = 0; index < count; ++index) task(index);
}

}  // namespace thinwire
