#include "store/repeated_calls.h"

#include <algorithm>

namespace thinwire::kv {

std::uint64_t RepeatedCalls::last_call(int worker, const Targets& targets) {
  std::map<std::string, std::uint64_t>& by_target = last_calls_[worker];
  std::uint64_t last = by_target[""];
  for (const std::string& target : targets) last = std::max(last, by_target[target]);
  if (std::ranges::count(targets, "") == 0) return last;
  for (const auto& [target, number] : by_target) last = std::max(last, number);
  return last;
}

std::uint64_t RepeatedCalls::find(std::uint64_t digest, std::uint64_t after) const {
  const auto equal = numbers_.find(digest);
  if (equal == numbers_.end()) return 0;
  const auto next = std::ranges::upper_bound(equal->second, after);
  return next == equal->second.end() ? 0 : *next;
}

std::uint64_t RepeatedCalls::record(std::uint64_t digest) {
  if (!numbers_.contains(digest)) oldest_first_.push_back(digest);
  numbers_[digest].push_back(++recorded_);
  if (oldest_first_.size() > kMaxRemembered) {
    numbers_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
  return recorded_;
}

}  // namespace thinwire::kv
