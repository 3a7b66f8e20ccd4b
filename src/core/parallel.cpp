#include "core/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "core/blocking.h"
#include "core/require.h"
#include "core/text.h"
#include "thinwire/core/threads.h"

namespace thinwire {

struct BackgroundTask::State {
  // Returns false if another thread has claimed the task.
  bool try_run() {
    if (claimed.exchange(true)) return false;
    const ThreadLimit alone(1);  // The other threads have tasks of their own.
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    done = true;
    return true;
  }

  std::function<void()> work;
  std::function<void()> on_done;
  std::mutex in_worker;  // Held from before a worker claims the task until it has reported.
  std::atomic<bool> claimed = false;
  std::atomic<bool> done = false;
  std::exception_ptr error;
};

namespace {

using Task = std::function<void(std::size_t)>;

constexpr int kMaxThreads = 1024;
constexpr int kEnoughToSaturateMemory = 8;

thread_local int own_limit = kMaxThreads;
thread_local int own_training_cores = 0;  // Above 0 only on a training thread.
std::atomic<int> busy_cores = 0;

int cores_per_rank() {
  static const int share = [] {
    cpu_set_t allowed;
    const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    const auto ranks = parse_integer(environment("LOCAL_WORLD_SIZE").value_or("")).value_or(1);
    return static_cast<int>(std::max(cores / std::max(ranks, 1LL), 1LL));
  }();
  return share;
}

std::atomic<int>& thread_limit() {
  static std::atomic<int> limit = std::min(cores_per_rank(), kEnoughToSaturateMemory);
  return limit;
}

// Worker threads that help with one `parallel_for` at a time, and otherwise run background tasks.
// Workers are started on demand.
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
    start_workers(workers);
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

  void enqueue(std::shared_ptr<BackgroundTask::State> task, std::size_t workers) {
    {
      const std::lock_guard lock(mutex_);
      start_workers(workers);
      max_in_background_ = workers;
      queue_.push_back(std::move(task));
    }
    work_ready_.notify_one();
  }

 private:
  void start_workers(std::size_t workers) {
    for (; started_workers_ < workers; ++started_workers_)
      std::thread([this] { run_worker(); }).detach();
  }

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
      work_ready_.wait(lock, [this] {
        return open_slots_ > 0 || (!queue_.empty() && in_background_ < max_in_background_);
      });
      open_slots_ > 0 ? join_call(lock) : run_in_background(lock);
    }
  }

  void join_call(std::unique_lock<std::mutex>& lock) {
    --open_slots_;
    ++busy_workers_;
    lock.unlock();
    run_tasks();
    lock.lock();
    if (--busy_workers_ == 0) workers_idle_.notify_one();
  }

  void run_in_background(std::unique_lock<std::mutex>& lock) {
    const std::shared_ptr<BackgroundTask::State> task = std::move(queue_.front());
    queue_.pop_front();
    ++in_background_;
    lock.unlock();
    if (const std::lock_guard running(task->in_worker); task->try_run()) task->on_done();
    lock.lock();
    --in_background_;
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
  std::deque<std::shared_ptr<BackgroundTask::State>> queue_;
  std::size_t in_background_ = 0;  // How many workers are running a task from `queue_`.
  std::size_t max_in_background_ = 0;
};

}  // namespace

int num_threads() { return thread_limit(); }

void set_num_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads,
          cat("threads must be from 1 to ", kMaxThreads, ", not ", threads));
  thread_limit() = threads;
}

void parallel_for(std::size_t count, const Task& task) {
  const std::size_t threads = std::min<std::size_t>(count, std::min(num_threads(), own_limit));
  bool done = false;
  if (threads > 1)
    run_blocking([&] { done = ThreadPool::instance().try_run(count, threads - 1, task); });
  for (std::size_t index = 0; !done && index < count; ++index) task(index);
}

BackgroundTask::BackgroundTask(std::function<void()> work, std::function<void()> on_done,
                               int workers)
    : state_(std::make_shared<State>()) {
  state_->work = std::move(work);
  state_->on_done = std::move(on_done);
  ThreadPool::instance().enqueue(state_, std::max(workers, 1));
}

BackgroundTask::~BackgroundTask() {
  state_->claimed = true;
  const std::lock_guard finished(state_->in_worker);
}

bool BackgroundTask::try_run() { return state_->try_run(); }

bool BackgroundTask::done() const {
  if (!state_->done) return false;
  if (state_->error) std::rethrow_exception(state_->error);
  return true;
}

ThreadLimit::ThreadLimit(int threads) : previous_(std::exchange(own_limit, threads)) {}
ThreadLimit::~ThreadLimit() { own_limit = previous_; }

void set_training_cores(int cores) {
  own_training_cores = cores;
  busy_cores = cores;
}

int free_threads() {
  const int threads = num_threads();
  return std::clamp(std::max(cores_per_rank(), threads) - busy_cores, 1, threads);
}

Waiting::Waiting() {
  if (own_training_cores > 0) busy_cores = 0;
}

Waiting::~Waiting() {
  if (own_training_cores > 0) busy_cores = own_training_cores;
}

}  // namespace thinwire
