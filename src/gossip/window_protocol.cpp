#include "gossip/window_protocol.h"

#include <algorithm>
#include <cmath>

#include "core/serialize.h"
#include "thinwire/collective/group.h"

namespace thinwire::gossip {
namespace {

using Message = RpcService::Message;
using Step = trace::Activity::Step;

}  // namespace

void WindowProtocol::open(RpcService& service) {
  service_ = &service;
  locks_ = std::make_shared<Locks>(
      service.loop(), cat("window '", printable(settings_.name), "' on rank ", settings_.rank));
  service.open(settings_.address, shared_from_this());
}

void WindowProtocol::resume() {
  busy_ = false;
  start_next_job();
}

void WindowProtocol::close(const std::exception_ptr& error) {
  if (service_ != nullptr) service_->close(settings_.address);
  on_stop(error);
}

void WindowProtocol::on_stop(const std::exception_ptr& error) {
  if (!error_) error_ = error;
  service_ = nullptr;
  locks_.reset();
  while (!jobs_.empty()) end_job(error_);
}

void WindowProtocol::enqueue(Job job) {
  jobs_.push_back(std::move(job));
  error_ ? end_job(error_) : start_next_job();
}

void WindowProtocol::start_next_job() {
  if (busy_ || jobs_.empty()) return;
  busy_ = true;
  run_or_fail_job([this] {
    Job& job = jobs_.front();
    if (std::ranges::all_of(job.inputs, &gpu::Event::completed)) {
      job.activity.begin_execution();
      return std::exchange(job.run, nullptr)(*this);
    }
    service_->loop().post_after(gpu::kPollInterval,
                                [self = shared_from_this()] { self->resume(); });
  });
}

void WindowProtocol::end_job(const std::exception_ptr& error) {
  const Promise promise = jobs_.front().promise;
  jobs_.pop_front();
  promise.finish(error);
  if (service_ == nullptr) return;
  service_->wake();  // Freeing the window, or closing the group, may be waiting for this job.
  service_->loop().post([self = shared_from_this()] { self->resume(); });
}

void WindowProtocol::run_or_fail_job(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception&) {
    end_job(std::current_exception());
  }
}

void WindowProtocol::send_requests(std::vector<Request> requests, Callback done) {
  struct PendingReplies {
    std::size_t remaining;
    Callback done;
    std::exception_ptr error;
  };
  if (requests.empty()) return done(nullptr);
  const auto pending =
      std::make_shared<PendingReplies>(PendingReplies{requests.size(), std::move(done)});
  for (Request& request : requests) {
    auto on_reply = [this, pending, on_response = std::move(request.on_response)](
                        const Message& message, std::exception_ptr error) {
      try {
        if (!error && on_response) on_response(message);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      if (!pending->error) pending->error = std::move(error);
      if (--pending->remaining == 0) run_or_fail_job([&] { pending->done(pending->error); });
    };
    const Message message{serialize(request.header, request.codec), request.payload};
    service_->call({settings_.address, request.peer, settings_.address}, message,
                   request.header.timeout, std::move(on_reply));
  }
}

WindowProtocol::RequestHeader WindowProtocol::make_header(Opcode opcode, bool locked,
                                                          WindowMessage::Metadata meta) const {
  return {opcode, locked ? settings_.rank : -1, locked ? settings_.timeout : Duration(), meta};
}

void WindowProtocol::check_not_held(const std::vector<LockId>& ids) const {
  for (const auto& [owner, peer] : ids) {
    if (!held_.contains({owner, peer})) continue;
    throw std::invalid_argument(cat("this rank already holds rank ", peer, "'s lock on rank ",
                                    owner, ": inside a mutex, pass require_mutex=False"));
  }
}

void WindowProtocol::send(const TensorView& t, double self_weight, std::vector<Delivery> deliveries,
                          bool accumulates, bool locked) {
  for (const Delivery& delivery : deliveries) {
    if (locked) check_not_held({{delivery.peer, settings_.rank}});
  }
  // Send nothing while p is tiny. The mass stays in `t`, so the sums are preserved, and sending
  // resumes once more mass has arrived.
  if (accumulates && std::abs(self_weight) < 1 && memory_.near_underflow()) return end_job(nullptr);
  const auto shared_deliveries = std::make_shared<std::vector<Delivery>>(std::move(deliveries));
  std::vector<Request> requests;
  try {
    const Step encoding(activity(), "encode");
    for (const WindowMessage& message :
         memory_.encode_messages(t, *shared_deliveries, accumulates)) {
      Delivery& delivery = (*shared_deliveries)[requests.size()];
      const std::string codec = accumulates || delivery.codec.exact() ? "" : delivery.codec.name();
      requests.push_back(
          {delivery.peer,
           make_header(accumulates ? Opcode::kAccumulate : Opcode::kPut, locked, message.meta),
           message.values, codec, [&delivery](auto&) { delivery.arrived = true; }});
    }
  } catch (const std::exception&) {
    // The copies of some destinations may have advanced, although nothing has been sent.
    memory_.finish_send(t, self_weight, *shared_deliveries, accumulates);
    throw;
  }
  activity().set_sending(true);
  activity().stall();
  send_requests(std::move(requests), [this, t, self_weight, shared_deliveries,
                                      accumulates](const std::exception_ptr& error) {
    memory_.finish_send(t, self_weight, *shared_deliveries, accumulates);
    end_job(error);
  });
}

void WindowProtocol::fetch(const std::vector<Delivery>& deliveries, bool locked) {
  std::vector<Request> requests;
  for (const Delivery& delivery : deliveries) {
    if (locked) check_not_held({{delivery.peer, settings_.rank}});
    const auto on_response = [this, delivery](const Message& response) {
      const Step decoding(activity(), "decode");
      ByteReader reader(response.header, "answer to a get");
      memory_.receive_fetched(delivery, {get<WindowMessage::Metadata>(reader), response.payload});
    };
    const WindowMessage::Metadata copy_meta{.base_version = memory_.fetched_version(delivery.peer)};
    requests.push_back({delivery.peer,
                        make_header(Opcode::kGet, locked, copy_meta),
                        {},
                        delivery.codec.name(),
                        on_response});
  }
  activity().set_sending(true);
  activity().stall();
  send_requests(std::move(requests), [this](const std::exception_ptr& error) { end_job(error); });
}

void WindowProtocol::update(const UpdateOptions& options, bool by_topology) {
  std::vector<LockId> ids;
  for (const auto& [source, weight] : options.round->src) {
    if (options.require_mutex) ids.emplace_back(settings_.rank, source);
  }
  check_not_held(ids);
  const auto combine = [this, options, by_topology, ids](std::exception_ptr error) {
    if (error) return end_job(error);
    try {
      for (const auto& [source, weight] : options.round->src) {
        const auto loss = service_->loss_of(source, /*unless_left=*/true);
        if (loss && options.needs_sources) std::rethrow_exception(loss);
      }
      const Step averaging(activity(), "average");
      memory_.update(options, by_topology);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    release(ids, [this, error] { end_job(error); });
  };
  acquire(ids, 0, service_->loop().now() + settings_.timeout, combine);
}

void WindowProtocol::lock(const std::vector<LockId>& ids, Duration timeout) {
  check_not_held(ids);
  acquire(ids, 0, service_->loop().now() + timeout,
          [this](const std::exception_ptr& error) { end_job(error); });
}

void WindowProtocol::unlock(const std::vector<LockId>& ids) {
  if (!std::ranges::all_of(ids, [this](const LockId& id) { return held_.contains(id); }))
    throw std::invalid_argument("this rank does not hold those locks");
  release(ids, [this] { end_job(nullptr); });
}

// A rank requests its own locks by RPC too, like any others.
void WindowProtocol::acquire(std::vector<LockId> ids, std::size_t taken, Duration deadline,
                             Callback done) {
  if (taken == ids.size()) return done(nullptr);
  const auto [owner, peer] = ids[taken];
  const Duration time_left = std::max(deadline - service_->loop().now(), Duration());
  activity().stall("wait for a lock");
  send_requests({{owner, {Opcode::kLock, peer, time_left}}},
                [this, ids = std::move(ids), taken, deadline,
                 done = std::move(done)](const std::exception_ptr& error) mutable {
                  if (!error) {
                    held_.insert(ids[taken]);
                    return acquire(std::move(ids), taken + 1, deadline, std::move(done));
                  }
                  ids.resize(taken);
                  release(ids, [done, error] { done(error); });
                });
}

// Errors are ignored, because a lock whose owner has gone is no longer held either.
void WindowProtocol::release(const std::vector<LockId>& ids, const std::function<void()>& done) {
  std::vector<Request> requests;
  for (const auto& [owner, peer] : ids) {
    held_.erase({owner, peer});
    requests.push_back({owner, {Opcode::kUnlock, peer}});
  }
  send_requests(std::move(requests), [done](const std::exception_ptr& /*error*/) { done(); });
}

std::size_t WindowProtocol::max_payload_size() const {
  // Far more than fp64 needs, because a codec with short blocks may have large tables.
  return (std::size_t{64} << 10) + 32 * memory_.x().count();
}

void WindowProtocol::serve(int peer, Message request, RpcService::ResponseCallback respond) {
  ByteReader reader(request.header, "request to a window");
  const auto header = get<RequestHeader>(reader);
  const std::string_view codec_name = header.opcode > Opcode::kGet ? "" : reader.get_text();
  const Codec codec = codec_name.empty() ? Codec() : Codec(codec_name);
  const bool is_lock_request = header.opcode == Opcode::kLock || header.opcode == Opcode::kUnlock;
  const auto& allowed = header.opcode == Opcode::kGet ? settings_.destinations : settings_.sources;
  if (header.opcode > Opcode::kUnlock) reader.fail("it asks for nothing known");
  if (!is_lock_request && !std::ranges::binary_search(allowed, peer))
    reader.fail("its sender is not a neighbour");
  if (header.lock != peer && peer != settings_.rank && (is_lock_request || header.lock != -1))
    reader.fail("it is for another rank's lock");

  if (header.opcode == Opcode::kUnlock) locks_->release(header.lock, peer);
  if (header.opcode == Opcode::kUnlock || header.lock == -1)
    return respond(execute(peer, header, request.payload, codec), nullptr);
  // The event loop executes a transfer in one go, so the lock is released at once.
  const auto on_granted = [=, this, payload = request.payload](std::exception_ptr error) {
    if (error || is_lock_request) return respond({}, error);
    Message result;
    try {
      result = execute(peer, header, payload, codec);
    } catch (const std::exception& failure) {
      error = std::make_exception_ptr(MismatchError(failure.what()));
    }
    respond(std::move(result), error);
    locks_->release(header.lock, peer);
  };
  const Duration timeout = std::clamp(header.timeout, Duration(), GroupOptions::kLongestTimeout);
  locks_->acquire(header.lock, peer, timeout, on_granted);
}

Message WindowProtocol::execute(int peer, const RequestHeader& header, const Buffer& payload,
                                const Codec& codec) {
  if (header.opcode == Opcode::kUnlock) return {};
  const bool reads = header.opcode == Opcode::kGet;
  const trace::Span span(reads ? "encode" : "decode", settings_.name + ", served");
  if (!reads) {
    memory_.receive(peer, {header.meta, payload}, codec, header.opcode == Opcode::kAccumulate);
    return {};
  }
  const WindowMessage message = memory_.encode_for_reader(peer, codec, header.meta.base_version);
  return {serialize(message.meta), message.values};
}

void WindowProtocol::on_departure(int peer) { locks_->on_peer_lost(peer, service_->loss_of(peer)); }

}  // namespace thinwire::gossip
