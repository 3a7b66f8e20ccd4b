#include "store/client.h"

namespace thinwire::kv {

void Client::start() {
  started_ = true;
  if (service_ != nullptr) last_report_ = service_->loop().now();
  start_ready_calls();
}

void Client::detach(const std::exception_ptr& error) {
  if (service_ != nullptr) {
    service_->close(server_address_);
    service_->close(address_);
  }
  on_stop(error);
}

void Client::open(CallId id, RequestBatch batch) {
  if (error_) return batch.promise.finish(error_);
  calls_.emplace(id, CallState{std::move(batch)});
  start_ready_calls();
}

// Calls start in order. An exclusive call starts once it is the oldest, and nothing else starts
// until it has ended.
void Client::start_ready_calls() {
  while (started_) {
    const auto next = calls_.lower_bound(next_to_start_);
    if (next == calls_.end()) return;
    const bool is_oldest = next == calls_.begin();
    if (!is_oldest && (next->second.batch.exclusive || calls_.begin()->second.batch.exclusive))
      return;
    const CallId id = next->first;
    CallState& call = next->second;
    next_to_start_ = id + 1;
    call.started = true;
    call.batch.activity.begin_execution();
    for (Request& request : std::exchange(call.queued, {})) dispatch(id, call, std::move(request));
    finish_if_done(id);
  }
}

void Client::send(CallId id, Request request) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  CallState& call = found->second;
  call.started ? dispatch(id, call, std::move(request)) : call.queued.push_back(std::move(request));
}

void Client::dispatch(CallId id, CallState& call, Request request) {
  ++call.outstanding;
  call.batch.activity.set_sending(true);
  call.batch.activity.stall();
  auto callback = [this, id, &call, server = request.server,
                   on_response = std::move(request.on_response)](const Message& message,
                                                                 std::exception_ptr error) {
    try {
      if (!error && on_response) {
        const trace::Activity::Step decoding(call.batch.activity, "decode");
        on_response(message);
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    const bool ignore_error = !call.batch.fail_on_server_loss && service_->loss_of(server);
    if (!call.error && !ignore_error) call.error = std::move(error);
    if (--call.outstanding > 0) return call.batch.activity.stall();
    finish_if_done(id);
    start_ready_calls();
  };
  // A server that waits for other workers enforces the timeout, because it knows who is missing.
  // Meanwhile it sends keepalives, so this worker's own deadline catches only a lost request.
  service_->call({address_, request.server, server_address_}, request.message,
                 /*timeout=*/{}, std::move(callback));
}

void Client::seal(CallId id, const std::exception_ptr& error) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  found->second.sealed = true;
  if (error) found->second.error = error;
  finish_if_done(id);
  start_ready_calls();
}

void Client::finish_if_done(CallId id) {
  CallState& call = calls_.at(id);
  if (!call.started || !call.sealed || call.outstanding > 0) return;
  try {
    if (!call.error && call.batch.on_success) call.batch.on_success();
  } catch (const std::exception&) {
    call.error = std::current_exception();
  }
  const Promise promise = call.batch.promise;
  const std::exception_ptr error = call.error;
  calls_.erase(id);
  promise.finish(error);
  service_->wake();  // The group's `close` may be waiting for this call.
}

void Client::report_progress(const std::vector<int>& servers, Duration interval) {
  if (!started_ || service_ == nullptr || service_->loop().now() - last_report_ <= interval) return;
  last_report_ = service_->loop().now();
  for (const int server : servers) {
    service_->call({address_, server, server_address_}, {serialize(Opcode::kProgress, "")},
                   /*timeout=*/{}, [](const Message& /*response*/, const auto& /*error*/) {});
  }
}

void Client::serve(int /*peer*/, Message /*request*/, RpcService::ResponseCallback /*respond*/) {
  throw Error("it is meant for a server");
}

void Client::on_stop(const std::exception_ptr& error) {
  if (!error_) error_ = error;
  service_ = nullptr;
  while (!calls_.empty()) {
    const Promise promise = calls_.extract(calls_.begin()).mapped().batch.promise;
    promise.finish(error_);
  }
}

}  // namespace thinwire::kv
