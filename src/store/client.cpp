#include "store/client.h"

namespace thinwire::kv {

void Client::begin() {
  begun_ = true;
  if (service_ != nullptr) last_report_ = service_->loop().now();
  start_what_may();
}

void Client::detach(const std::exception_ptr& error) {
  if (service_ != nullptr) {
    service_->close(servers_);
    service_->close(address_);
  }
  on_stop(error);
}

void Client::open(Number number, Errand errand) {
  if (error_) return errand.promise.finish(error_);
  running_.emplace(number, Running{std::move(errand)});
  start_what_may();
}

// In order, so that nothing overtakes a call that waits for those before it, nor its answers.
void Client::start_what_may() {
  while (begun_) {
    const auto next = running_.lower_bound(unstarted_);
    if (next == running_.end()) return;
    const bool first = next == running_.begin();
    if (!first &&
        (next->second.errand.after_earlier || running_.begin()->second.errand.after_earlier))
      return;
    const Number number = next->first;
    Running& running = next->second;
    unstarted_ = number + 1;
    running.started = true;
    running.errand.activity.begin_execution();
    for (Request& request : std::exchange(running.held, {}))
      dispatch(number, running, std::move(request));
    end_if_done(number);
  }
}

void Client::send(Number number, Request request) {
  const auto found = running_.find(number);
  if (found == running_.end()) return;
  Running& running = found->second;
  running.started ? dispatch(number, running, std::move(request))
                  : running.held.push_back(std::move(request));
}

void Client::dispatch(Number number, Running& running, Request request) {
  ++running.unanswered;
  running.errand.activity.set_sending(true);
  running.errand.activity.stall();
  auto answer = [this, number, &running, server = request.server,
                 on_answer = std::move(request.on_answer)](const Message& message,
                                                           std::exception_ptr error) {
    try {
      if (!error && on_answer) {
        const trace::Activity::Step decoding(running.errand.activity, "decode");
        on_answer(message);
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    const bool excused = !running.errand.minds_losses && service_->loss_of(server);
    if (!running.error && !excused) running.error = std::move(error);
    if (--running.unanswered > 0) return running.errand.activity.stall();
    end_if_done(number);
    start_what_may();
  };
  // A server that waits for other workers keeps the deadline, as it knows who is missing. Meanwhile
  // it reassures this one, whose own deadline is for a request that has gone astray.
  service_->call({address_, request.server, servers_}, request.message,
                 /*patience=*/{}, std::move(answer));
}

void Client::seal(Number number, const std::exception_ptr& error) {
  const auto found = running_.find(number);
  if (found == running_.end()) return;
  found->second.sealed = true;
  if (error) found->second.error = error;
  end_if_done(number);
  start_what_may();
}

void Client::end_if_done(Number number) {
  Running& running = running_.at(number);
  if (!running.started || !running.sealed || running.unanswered > 0) return;
  try {
    if (!running.error && running.errand.finish) running.errand.finish();
  } catch (const std::exception&) {
    running.error = std::current_exception();
  }
  const Promise promise = running.errand.promise;
  const std::exception_ptr error = running.error;
  running_.erase(number);
  promise.finish(error);
  service_->wake();  // The group's closing may be waiting for this.
}

void Client::report_progress(const std::vector<int>& servers, Duration interval) {
  if (!begun_ || service_ == nullptr || service_->loop().now() - last_report_ <= interval) return;
  last_report_ = service_->loop().now();
  for (const int server : servers) {
    service_->call({address_, server, servers_}, {serialize(Verb::kProgress, "")},
                   /*patience=*/{}, [](const Message& /*answer*/, const auto& /*error*/) {});
  }
}

void Client::serve(int /*peer*/, Message /*request*/, RpcService::Answer /*answer*/) {
  throw Error("it is meant for a server");
}

void Client::on_stop(const std::exception_ptr& error) {
  if (!error_) error_ = error;
  service_ = nullptr;
  while (!running_.empty()) {
    const Promise promise = running_.extract(running_.begin()).mapped().errand.promise;
    promise.finish(error_);
  }
}

}  // namespace thinwire::kv
