#pragma once

// The `EventLoop` that uses a real thread and clock. Sockets do their I/O on the same thread.

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <thread>

#include "thinwire/core/event_loop.h"

namespace thinwire {

/// Runs Asio's event loop on its own thread, which sleeps when there is nothing to do. The loop
/// must be destroyed from another thread.
class ThreadLoop final : public EventLoop {
 public:
  ThreadLoop();
  ~ThreadLoop() override;

  asio::io_context& context() { return context_; }

  Duration now() const override;
  void post(Task task) override;
  void post_after(Duration delay, Task task) override;
  void await(const Future& future) override;

 private:
  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{context_.get_executor()};
  std::thread thread_;
};

}  // namespace thinwire
