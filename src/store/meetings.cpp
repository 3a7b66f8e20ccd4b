#include "store/meetings.h"

#include <algorithm>

namespace thinwire::kv {

void Meetings::arrive(const std::string& topic, int worker, Arrival arrival) {
  Meeting& meeting = meetings_[topic];
  if (!meeting.emplace(worker, std::move(arrival)).second)
    throw Error("it is already waiting there");
  if (conclude(meeting)) meetings_.erase(topic);
}

void Meetings::release() {
  std::erase_if(meetings_, [this](const auto& entry) { return conclude(entry.second); });
}

std::vector<int> Meetings::absent(const Meeting& meeting) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < team_.size(); ++rank) {
    const bool needed = team_.synchronous() || (rank == 0 && meeting.begin()->second.needs_first);
    if (!meeting.contains(rank) && (needed || !team_.gone[rank])) ranks.push_back(rank);
  }
  return ranks;
}

bool Meetings::conclude(const Meeting& meeting) const {
  std::exception_ptr error;
  const std::vector<int> ranks = absent(meeting);
  for (const int rank : ranks) error = error ? error : team_.gone[rank];
  if (!error && !ranks.empty()) return false;
  const auto& [first_rank, first] = *meeting.begin();
  for (const auto& [rank, arrival] : meeting) {
    if (!error) error = arrival.error;
    if (error || arrival.title == first.title) continue;
    error = std::make_exception_ptr(
        MismatchError(cat("ranks disagree: rank ", first_rank, " called ", printable(first.title),
                          ", but rank ", rank, " called ", printable(arrival.title))));
  }
  for (const auto& [rank, arrival] : meeting) arrival.answer({{}, first.body}, error);
  return true;
}

void Meetings::expire(Duration deadline) {
  std::erase_if(meetings_, [&](const auto& entry) {
    const Meeting& meeting = entry.second;
    if (std::ranges::any_of(meeting, [&](auto& one) { return one.second.since > deadline; }))
      return false;
    for (const auto& [rank, arrival] : meeting)
      arrival.answer({},
                     team_.timeout(rank, absent(meeting), cat("in ", printable(arrival.title))));
    return true;
  });
}

}  // namespace thinwire::kv
