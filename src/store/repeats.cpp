#include "store/repeats.h"

#include <algorithm>

namespace thinwire::kv {

bool RepeatedCalls::is_repeat(int worker, std::uint64_t digest) const {
  const auto found = counts_.find(digest);
  if (found == counts_.end()) return false;
  const auto& by_worker = found->second;
  const std::uint64_t own = by_worker.contains(worker) ? by_worker.at(worker) : 0;
  return std::ranges::any_of(by_worker, [own](const auto& other) { return other.second > own; });
}

void RepeatedCalls::count(int worker, std::uint64_t digest) {
  if (!counts_.contains(digest)) oldest_first_.push_back(digest);
  ++counts_[digest][worker];
  if (oldest_first_.size() <= kMostRemembered) return;
  counts_.erase(oldest_first_.front());
  oldest_first_.pop_front();
}

}  // namespace thinwire::kv
