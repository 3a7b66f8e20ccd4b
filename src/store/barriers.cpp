#include "store/barriers.h"

#include <algorithm>

namespace thinwire::kv {

void Barriers::arrive(const std::string& barrier_id, int worker, Arrival arrival) {
  Barrier& barrier = barriers_[barrier_id];
  if (!barrier.emplace(worker, std::move(arrival)).second)
    throw Error("it is already waiting there");
  if (try_complete(barrier)) barriers_.erase(barrier_id);
}

void Barriers::release() {
  std::erase_if(barriers_, [this](const auto& entry) { return try_complete(entry.second); });
}

std::vector<int> Barriers::missing_workers(const Barrier& barrier) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < worker_set_.size(); ++rank) {
    const bool needed =
        worker_set_.synchronous() || (rank == 0 && barrier.begin()->second.needs_worker0);
    if (!barrier.contains(rank) && (needed || !worker_set_.departed[rank])) ranks.push_back(rank);
  }
  return ranks;
}

bool Barriers::try_complete(const Barrier& barrier) const {
  std::exception_ptr error;
  const std::vector<int> ranks = missing_workers(barrier);
  for (const int rank : ranks) error = error ? error : worker_set_.departed[rank];
  if (!error && !ranks.empty()) return false;
  const auto& [first_rank, first] = *barrier.begin();
  for (const auto& [rank, arrival] : barrier) {
    if (!error) error = arrival.error;
    if (error || arrival.description == first.description) continue;
    error = std::make_exception_ptr(MismatchError(
        cat("ranks disagree: rank ", first_rank, " called ", printable(first.description),
            ", but rank ", rank, " called ", printable(arrival.description))));
  }
  for (const auto& [rank, arrival] : barrier) arrival.respond({{}, first.payload}, error);
  return true;
}

void Barriers::expire(Duration deadline) {
  std::erase_if(barriers_, [&](const auto& entry) {
    const Barrier& barrier = entry.second;
    if (std::ranges::any_of(barrier,
                            [&](auto& waiting) { return waiting.second.since > deadline; }))
      return false;
    for (const auto& [rank, arrival] : barrier)
      arrival.respond({}, worker_set_.timeout(rank, missing_workers(barrier),
                                              cat("in ", printable(arrival.description))));
    return true;
  });
}

}  // namespace thinwire::kv
