#include "gossip/window_protocol.h"

#include <algorithm>
#include <cmath>

#include "core/serialize.h"
#include "thinwire/collective/group.h"

namespace thinwire::gossip {
namespace {

using namespace std::chrono_literals;
using Message = RpcService::Message;
using Step = trace::Activity::Step;

constexpr Duration kDevicePoll = 50us;

}  // namespace

void WindowProtocol::open(RpcService& service) {
  service_ = &service;
  locks_ = std::make_shared<Locks>(
      service.loop(), cat("window '", printable(settings_.name), "' on rank ", settings_.rank));
  service.open(settings_.address, shared_from_this());
}

void WindowProtocol::begin() {
  busy_ = false;
  advance();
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
  error_ ? end_job(error_) : advance();
}

void WindowProtocol::advance() {
  if (busy_ || jobs_.empty()) return;
  busy_ = true;
  attempt([this] {
    Job& job = jobs_.front();
    if (std::ranges::all_of(job.inputs, &gpu::Event::passed)) {
      job.activity.begin_execution();
      return std::exchange(job.run, nullptr)(*this);
    }
    service_->loop().post_after(kDevicePoll, [self = shared_from_this()] { self->begin(); });
  });
}

void WindowProtocol::end_job(const std::exception_ptr& error) {
  const Promise promise = jobs_.front().promise;
  jobs_.pop_front();
  promise.finish(error);
  if (service_ == nullptr) return;
  service_->wake();  // A free, or the group's closing, may be waiting for this.
  service_->loop().post([self = shared_from_this()] { self->begin(); });
}

void WindowProtocol::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception&) {
    end_job(std::current_exception());
  }
}

void WindowProtocol::ask(std::vector<Request> requests, Then then) {
  struct Tally {
    std::size_t unanswered;
    Then then;
    std::exception_ptr error;
  };
  if (requests.empty()) return then(nullptr);
  const auto tally = std::make_shared<Tally>(Tally{requests.size(), std::move(then)});
  for (Request& request : requests) {
    auto answer = [this, tally, on_answer = std::move(request.on_answer)](
                      const Message& message, std::exception_ptr error) {
      try {
        if (!error && on_answer) on_answer(message);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      if (!tally->error) tally->error = std::move(error);
      if (--tally->unanswered == 0) attempt([&] { tally->then(tally->error); });
    };
    const Message message{serialize(request.order, request.codec), request.body};
    service_->call({settings_.address, request.peer, settings_.address}, message,
                   request.order.timeout, std::move(answer));
  }
}

WindowProtocol::Order WindowProtocol::order_for(Verb verb, bool locked, Parcel::Tag tag) const {
  return {verb, locked ? settings_.rank : -1, locked ? settings_.timeout : Duration(), tag};
}

void WindowProtocol::check_not_held(const std::vector<LockName>& names) const {
  for (const auto& [keeper, peer] : names) {
    if (!held_.contains({keeper, peer})) continue;
    throw std::invalid_argument(cat("this rank already holds rank ", peer, "'s lock on rank ",
                                    keeper, ": inside a mutex, pass require_mutex=False"));
  }
}

void WindowProtocol::send(const TensorView& t, double self_weight, std::vector<Delivery> deliveries,
                          bool adds, bool locked) {
  for (const Delivery& delivery : deliveries) {
    if (locked) check_not_held({{delivery.peer, settings_.rank}});
  }
  // The shares stay in `t`, so the sums are kept, and sending resumes once more mass has come.
  if (adds && std::abs(self_weight) < 1 && memory_.short_of_mass()) return end_job(nullptr);
  const auto shared = std::make_shared<std::vector<Delivery>>(std::move(deliveries));
  std::vector<Request> requests;
  {
    const Step encoding(activity(), "encode");
    for (const Parcel& parcel : memory_.pack(t, *shared, adds)) {
      Delivery& delivery = (*shared)[requests.size()];
      const std::string codec = adds || delivery.codec.exact() ? "" : delivery.codec.name();
      requests.push_back({delivery.peer,
                          order_for(adds ? Verb::kAccumulate : Verb::kPut, locked, parcel.tag),
                          parcel.values, codec, [&delivery](auto&) { delivery.arrived = true; }});
    }
  }
  activity().set_sending(true);
  activity().stall();
  ask(std::move(requests), [this, t, self_weight, shared, adds](const std::exception_ptr& error) {
    memory_.settle(t, self_weight, *shared, adds);
    end_job(error);
  });
}

void WindowProtocol::fetch(const std::vector<Delivery>& wanted, bool locked) {
  std::vector<Request> requests;
  for (const Delivery& one : wanted) {
    if (locked) check_not_held({{one.peer, settings_.rank}});
    const auto take = [this, one](const Message& answer) {
      const Step decoding(activity(), "decode");
      ByteReader reader(answer.header, "answer to a get");
      memory_.take_fetched(one, {get<Parcel::Tag>(reader), answer.body});
    };
    const Parcel::Tag known{.follows = memory_.fetched_from(one.peer)};
    requests.push_back(
        {one.peer, order_for(Verb::kGet, locked, known), {}, one.codec.name(), take});
  }
  activity().set_sending(true);
  activity().stall();
  ask(std::move(requests), [this](const std::exception_ptr& error) { end_job(error); });
}

void WindowProtocol::update(const UpdateOptions& options, bool by_topology) {
  std::vector<LockName> names;
  for (const auto& [source, weight] : options.round->src) {
    if (options.require_mutex) names.emplace_back(settings_.rank, source);
  }
  check_not_held(names);
  const auto combine = [this, options, by_topology, names](std::exception_ptr error) {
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
    release(names, [this, error] { end_job(error); });
  };
  acquire(names, 0, service_->loop().now() + settings_.timeout, combine);
}

void WindowProtocol::lock(const std::vector<LockName>& names, Duration timeout) {
  check_not_held(names);
  acquire(names, 0, service_->loop().now() + timeout,
          [this](const std::exception_ptr& error) { end_job(error); });
}

void WindowProtocol::unlock(const std::vector<LockName>& names) {
  if (!std::ranges::all_of(names, [this](const LockName& name) { return held_.contains(name); }))
    throw std::invalid_argument("this rank does not hold those locks");
  release(names, [this] { end_job(nullptr); });
}

// A rank asks for its own locks as it would for any others.
void WindowProtocol::acquire(std::vector<LockName> names, std::size_t taken, Duration deadline,
                             Then then) {
  if (taken == names.size()) return then(nullptr);
  const auto [keeper, peer] = names[taken];
  const Duration left = std::max(deadline - service_->loop().now(), Duration());
  activity().stall("wait for a lock");
  ask({{keeper, {Verb::kLock, peer, left}}},
      [this, names = std::move(names), taken, deadline,
       then = std::move(then)](const std::exception_ptr& error) mutable {
        if (!error) {
          held_.insert(names[taken]);
          return acquire(std::move(names), taken + 1, deadline, std::move(then));
        }
        names.resize(taken);
        release(names, [then, error] { then(error); });
      });
}

// A lock whose keeper has gone is no longer held either.
void WindowProtocol::release(const std::vector<LockName>& names,
                             const std::function<void()>& then) {
  std::vector<Request> requests;
  for (const auto& [keeper, peer] : names) {
    held_.erase({keeper, peer});
    requests.push_back({keeper, {Verb::kUnlock, peer}});
  }
  ask(std::move(requests), [then](const std::exception_ptr& /*error*/) { then(); });
}

std::size_t WindowProtocol::largest_body() const {
  // Far more than fp64, as a codec with short blocks may have large tables.
  return (std::size_t{64} << 10) + 32 * memory_.x().count();
}

void WindowProtocol::serve(int peer, Message request, RpcService::Answer answer) {
  ByteReader reader(request.header, "request to a window");
  const auto order = get<Order>(reader);
  const std::string_view codec_name = order.verb > Verb::kGet ? "" : reader.get_text();
  const Codec codec = codec_name.empty() ? Codec() : Codec(codec_name);
  const bool on_a_lock = order.verb == Verb::kLock || order.verb == Verb::kUnlock;
  const auto& allowed = order.verb == Verb::kGet ? settings_.destinations : settings_.sources;
  if (order.verb > Verb::kUnlock) reader.fail("it asks for nothing known");
  if (!on_a_lock && !std::ranges::binary_search(allowed, peer)) reader.fail("it is no neighbour's");
  if (order.lock != peer && peer != settings_.rank && (on_a_lock || order.lock != -1))
    reader.fail("it is for another rank's lock");

  if (order.verb == Verb::kUnlock) locks_->release(order.lock, peer);
  if (order.verb == Verb::kUnlock || order.lock == -1)
    return answer(carry_out(peer, order, request.body, codec), nullptr);
  // The loop does a transfer in one go, so it has the lock for no time at all.
  const auto granted = [=, this, body = request.body](std::exception_ptr error) {
    if (error || on_a_lock) return answer({}, error);
    Message result;
    try {
      result = carry_out(peer, order, body, codec);
    } catch (const std::exception& refusal) {
      error = std::make_exception_ptr(MismatchError(refusal.what()));
    }
    answer(std::move(result), error);
    locks_->release(order.lock, peer);
  };
  const Duration timeout = std::clamp(order.timeout, Duration(), GroupOptions::kLongestTimeout);
  locks_->acquire(order.lock, peer, timeout, granted);
}

Message WindowProtocol::carry_out(int peer, const Order& order, const Buffer& body,
                                  const Codec& codec) {
  if (order.verb == Verb::kUnlock) return {};
  const bool reads = order.verb == Verb::kGet;
  const trace::Span span(reads ? "encode" : "decode", settings_.name + ", served");
  if (!reads) {
    memory_.take(peer, {order.tag, body}, codec, order.verb == Verb::kAccumulate);
    return {};
  }
  const Parcel parcel = memory_.pack_for_reader(peer, codec, order.tag.follows);
  return {serialize(parcel.tag), parcel.values};
}

void WindowProtocol::on_departure(int peer) { locks_->abandon(peer, service_->loss_of(peer)); }

}  // namespace thinwire::gossip
