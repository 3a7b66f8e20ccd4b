#pragma once

// Deduplication of the writes and optimizer calls that several workers make.

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

namespace thinwire::kv {

/// Recognises a call that several workers make because they run the same script. Only the first
/// worker's call takes effect, so a slow worker cannot undo what a fast worker has done since.
///
/// The calls that took effect are numbered. A call is a repeat if an equal call has a higher number
/// than the worker's own last call on the same targets. So each worker's calls keep their order.
class RepeatedCalls {
 public:
  /// The names of the things that a call changes. The empty name stands for everything.
  using Targets = std::vector<std::string>;

  /// Runs `apply`, unless the call is a repeat. `digest` identifies the call's arguments and its
  /// `LogicalTime`. A call whose `apply` throws is not recorded.
  template <class Apply>
  void apply_once(int worker, const Targets& targets, std::uint64_t digest, Apply apply) {
    std::uint64_t number = find(digest, last_call(worker, targets));
    if (number == 0) {
      apply();
      number = record(digest);
    }
    for (const std::string& target : targets) last_calls_[worker][target] = number;
  }

 private:
  static constexpr std::size_t kMaxRemembered = std::size_t{1} << 17;

  // These return a call's number, which counts from 1, or 0 for none.
  std::uint64_t last_call(int worker, const Targets& targets);
  std::uint64_t find(std::uint64_t digest, std::uint64_t after) const;
  std::uint64_t record(std::uint64_t digest);

  std::uint64_t recorded_ = 0;
  std::unordered_map<std::uint64_t, std::vector<std::uint64_t>> numbers_;  // By digest, ascending.
  /// The digests in `numbers_`, in the order of eviction.
  std::deque<std::uint64_t> oldest_first_;
  std::map<int, std::map<std::string, std::uint64_t>> last_calls_;  // By worker and target.
};

}  // namespace thinwire::kv
