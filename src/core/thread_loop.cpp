#include "core/thread_loop.h"

#include <pthread.h>

#include <asio/post.hpp>
#include <asio/steady_timer.hpp>

#include "core/blocking.h"

namespace thinwire {

ThreadLoop::ThreadLoop() : thread_([this] { context_.run(); }) {
  pthread_setname_np(thread_.native_handle(), "thinwire-loop");
}

ThreadLoop::~ThreadLoop() {
  context_.stop();
  run_blocking([this] { thread_.join(); });
}

Duration ThreadLoop::now() const { return std::chrono::steady_clock::now().time_since_epoch(); }

void ThreadLoop::post(Task task) { asio::post(context_, std::move(task)); }

void ThreadLoop::post_after(Duration delay, Task task) {
  auto timer = std::make_shared<asio::steady_timer>(context_, delay);
  timer->async_wait(
      [timer, task = std::move(task)](std::error_code /*never cancelled*/) { task(); });
}

void ThreadLoop::await(const Future& future) {
  run_blocking([&] {
    while (!future.wait_for(std::chrono::hours(1))) continue;
  });
}

std::shared_ptr<EventLoop> make_thread_loop() { return std::make_shared<ThreadLoop>(); }

}  // namespace thinwire
