// A carrier that is written in Python. The group's thread must never wait for the GIL, so it only
// queues errands. Python threads take them, and post the outcome back.

#include <condition_variable>
#include <mutex>
#include <utility>

#include "group.h"

namespace thinwire::python {
namespace {

struct Errand {
  int peer;
  bool sending;
  Buffer body;
};

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  void open(EventLoop& loop, Carrier::Listener& listener) {
    const std::lock_guard lock(mutex_);
    loop_ = &loop;
    listener_ = &listener;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  void add(Errand errand) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(errand));
    changed_.notify_all();
  }

  /// Sleeps until there are some. Empty once the carrier has gone.
  std::vector<Errand> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !waiting_.empty(); });
    return closed_ ? std::vector<Errand>() : std::exchange(waiting_, {});
  }

  void report(const Errand& errand, const std::optional<std::string>& failure) {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    loop_->post([self = shared_from_this(), errand, failure] {
      if (self->closed_) return;  // Only the loop writes it, once it has been opened.
      if (failure) return self->listener_->on_broken(errand.peer, *failure);
      if (errand.sending) self->listener_->on_sent(errand.peer);
      if (!errand.sending) self->listener_->on_received(errand.peer, errand.body);
      self->listener_->on_progress(errand.peer);
    });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Errand> waiting_;
  bool closed_ = false;
  EventLoop* loop_ = nullptr;
  Carrier::Listener* listener_ = nullptr;
};

// Python's handle. The carrier shares only the queue, so that it can go without the GIL.
struct Errands {
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

class QueueCarrier final : public Carrier {
 public:
  explicit QueueCarrier(std::shared_ptr<Queue> queue) : queue_(std::move(queue)) {}
  ~QueueCarrier() override { queue_->close(); }

  void start(EventLoop& loop, Listener& listener) override { queue_->open(loop, listener); }
  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    queue_->add({peer, true, body});
    return 0;
  }
  void receive(int peer, std::size_t size, std::uint64_t /*ticket*/) override {
    queue_->add({peer, false, pool_.allocate(size)});
  }

 private:
  std::shared_ptr<Queue> queue_;
  BufferPool pool_;
};

}  // namespace

std::unique_ptr<Carrier> make_carrier(nb::handle errands) {
  return std::make_unique<QueueCarrier>(nb::cast<Errands&>(errands).queue);
}

void bind_errands(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Errand>(module, "Errand")
      .def_ro("peer", &Errand::peer)
      .def_ro("sending", &Errand::sending)
      .def("body", [](const Errand& self) {
        auto* const held = new Buffer(self.body);
        const nb::capsule owner(held,
                                [](void* buffer) noexcept { delete static_cast<Buffer*>(buffer); });
        return nb::ndarray<nb::numpy, std::uint8_t>(held->data(), {held->size()}, owner);
      });
  nb::class_<Errands>(module, "Errands")
      .def(nb::init<>())
      .def(
          "take", [](Errands& self) { return self.queue->take(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "report",
          [](Errands& self, const Errand& errand, const std::optional<std::string>& failure) {
            self.queue->report(errand, failure);
          },
          "errand"_a, "failure"_a.none());
}

}  // namespace thinwire::python
