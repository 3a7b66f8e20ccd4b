// A carrier that is written in Python. The group's thread only queues errands. Python threads take
// them, and post the outcome back.

#include <mutex>
#include <utility>

#include "group.h"
#include "inbox.h"
#include "thinwire/codec/gpu.h"
#include "thinwire/core/error.h"

namespace thinwire::python {
namespace {

struct Errand {
  int peer;
  bool sending;
  Buffer body;
};

class Queue : public Inbox<Errand>, public std::enable_shared_from_this<Queue> {
 public:
  void open(EventLoop& loop, Carrier::Listener& listener) {
    const std::lock_guard lock(mutex_);
    loop_ = &loop;
    listener_ = &listener;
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
  EventLoop* loop_ = nullptr;
  Carrier::Listener* listener_ = nullptr;
};

// Python's handle. The carrier shares only the queue, so that it can go without the GIL.
struct Errands {
  Errands(bool on_host, int device) : on_host(on_host), device(device) {}

  // Which bodies it can carry.
  bool on_host;
  int device;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

class QueueCarrier final : public Carrier {
 public:
  explicit QueueCarrier(const Errands& errands) : queue_(errands.queue), on_host_(errands.on_host) {
    pool_.device = errands.device;
  }
  ~QueueCarrier() override { queue_->close(); }

  void start(EventLoop& loop, Listener& listener) override { queue_->open(loop, listener); }
  BufferPool pool() const override { return pool_; }

  // The ticket says whether the body is on a device.
  std::optional<std::uint64_t> send(int peer, const Buffer& body) override {
    if (!body.on_device() && !on_host_) return std::nullopt;
    queue_->add({peer, true, body});
    return body.on_device();
  }
  void receive(int peer, std::size_t size, std::uint64_t ticket) override {
    Errand errand{peer, false};
    try {
      if (ticket != 0 ? pool_.device < 0 : !on_host_)
        throw Error("its process group has other backends");
      errand.body = ticket != 0 ? Buffer(allocate_on_device(size, pool_.device), size, true)
                                : pool_.allocate(size);
    } catch (const std::exception& error) {
      return queue_->report(errand, error.what());
    }
    queue_->add(std::move(errand));
  }

 private:
  std::shared_ptr<Queue> queue_;
  bool on_host_;
  BufferPool pool_;
};

}  // namespace

std::unique_ptr<Carrier> make_carrier(nb::handle errands) {
  return std::make_unique<QueueCarrier>(nb::cast<Errands&>(errands));
}

void bind_errands(nb::module_& module) {
  nb::class_<Errand>(module, "Errand")
      .def_ro("peer", &Errand::peer)
      .def_ro("sending", &Errand::sending)
      .def_prop_ro("on_device", [](const Errand& self) { return self.body.on_device(); })
      .def("body", [](const Errand& self, int device) {
        auto* const held = new Buffer(self.body);
        const nb::capsule owner(held,
                                [](void* buffer) noexcept { delete static_cast<Buffer*>(buffer); });
        const int kind = held->on_device() ? nb::device::cuda::value : nb::device::cpu::value;
        return nb::ndarray<nb::pytorch, std::uint8_t>(held->data(), {held->size()}, owner, {},
                                                      nb::dtype<std::uint8_t>(), kind, device);
      });
  nb::class_<Errands>(module, "Errands")
      .def(nb::init<bool, int>(), "on_host"_a, "device"_a)
      .def(
          "take", [](Errands& self) { return self.queue->take(); }, Unlocked())
      .def(
          "report",
          [](Errands& self, const Errand& errand, const std::optional<std::string>& failure) {
            self.queue->report(errand, failure);
          },
          "errand"_a, "failure"_a.none());
}

}  // namespace thinwire::python
