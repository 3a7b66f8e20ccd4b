#include "store/sequencer.h"

#include <algorithm>
#include <span>

#include "thinwire/core/error.h"

namespace thinwire::kv {

Sequencer::Sequencer(int rank, std::vector<int> servers, int workers, Callbacks callbacks)
    : rank_(rank),
      servers_(std::move(servers)),
      callbacks_(std::move(callbacks)),
      workers_(workers) {}

void Sequencer::submit(int worker, std::function<void()> operation) {
  if (workers_[worker].aborted) return;
  workers_[worker].pending.push_back(std::move(operation));
  if (rank_ == leader()) return count_ready(worker, 0);
  callbacks_.send(leader(), {Notice::Type::kReady, worker});
}

void Sequencer::abort(int worker, int lost) {
  if (workers_[worker].aborted) return;
  const Notice notice{Notice::Type::kAbort, worker, lost};
  if (rank_ == leader()) {
    send_to_followers(notice);
  } else if (lost != leader()) {
    return callbacks_.send(leader(), notice);  // The leader may have ordered operations.
  }
  drop(worker, lost);
}

void Sequencer::receive(int server, const Notice& notice) {
  const auto [type, worker, lost] = notice;
  const auto sender = std::ranges::find(servers_, server);
  if (sender == servers_.end() || server == rank_ || worker < 0 || worker >= std::ssize(workers_))
    throw DecodeError("its notice is not about this key's servers and workers");
  if (workers_[worker].aborted) return;

  if (type == Notice::Type::kReady && rank_ == leader())
    return count_ready(worker, sender - servers_.begin());
  if (type == Notice::Type::kRun && server == leader() && !workers_[worker].pending.empty())
    return run_next(worker);
  if (type == Notice::Type::kAbort && std::ranges::count(servers_, lost) != 0)
    return server == leader() ? drop(worker, lost) : abort(worker, lost);
  throw DecodeError("its notice is out of order");
}

void Sequencer::send_to_followers(const Notice& notice) const {
  for (const int server : std::span(servers_).subspan(1)) callbacks_.send(server, notice);
}

void Sequencer::count_ready(int worker, std::size_t server_index) {
  std::vector<std::size_t>& ready = workers_[worker].ready;
  ready.resize(servers_.size());
  ++ready[server_index];
  if (std::ranges::count(ready, 0) != 0) return;
  for (std::size_t& count : ready) --count;
  send_to_followers({Notice::Type::kRun, worker});
  run_next(worker);
}

void Sequencer::run_next(int worker) {
  const std::function<void()> operation = std::move(workers_[worker].pending.front());
  workers_[worker].pending.pop_front();
  operation();
}

void Sequencer::drop(int worker, int lost) {
  workers_[worker] = {.aborted = true};
  callbacks_.on_abort(worker, lost);
}

}  // namespace thinwire::kv
