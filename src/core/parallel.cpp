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

// Worker threads that help with one `parallel_for` at a time. Workers are started on demand.
class ThreadPool {
 public:
  /// The pool is never destroyed, as its threads sleep until the process ends. A forked child has
  /// none of those threads, so it starts again with an empty pool.
  static ThreadPool& instance() {
    static ThreadPool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
      return new ThreadPool;
    }();
    return *pool;
  }

  /// Runs all tasks on the caller and up to `workers` threads. Returns false if the pool is busy.
  bool try_run(std::size_t count, std::size_t workers, const Task& task) {
    std::unique_lock lock(mutex_);
    if (task_ != nullptr) return false;
    for (; started_workers_ < workers; ++started_workers_)
      std::thread([this] { run_worker(); }).detach();
    task_ = &task;
    count_ = count;
    next_index_ = 0;
    open_slots_ = workers;
    lock.unlock();
    work_ready_.notify_all();
    run_tasks();
    lock.lock();
    open_slots_ = 0;  // Do not wait for workers that have not woken up yet.
    workers_idle_.wait(lock, [this] { return busy_workers_ == 0; });
    task_ = nullptr;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return true;
  }

 private:
  void run_tasks() {
    try {
      for (std::size_t index = 0; (index = next_index_++) < count_;) (*task_)(index);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
      next_index_ = count_;
    }
  }

  [[noreturn]] void run_worker() {
    pthread_setname_np(pthread_self(), "thinwire-pool");
    std::unique_lock lock(mutex_);
    while (true) {
      work_ready_.wait(lock, [this] { return open_slots_ > 0; });
      --open_slots_;
      ++busy_workers_;
      lock.unlock();
      run_tasks();
      lock.lock();
      if (--busy_workers_ == 0) workers_idle_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_ready_;
  std::condition_variable workers_idle_;
  std::size_t started_workers_ = 0;
  std::size_t open_slots_ = 0;  // How many more workers may join the current call.
  std::size_t busy_workers_ = 0;
  const Task* task_ = nullptr;  // Null while the pool is free.
  std::exception_ptr error_;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_index_ = 0;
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
  if (threads > 1 && ThreadPool::instance().try_run(count, threads - 1, task)) return;
  for (std::size_t index = 0; index < count; ++index) task(index);
}

}  // namespace thinwire
