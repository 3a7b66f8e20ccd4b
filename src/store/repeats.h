#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <unordered_map>

namespace thinwire::kv {

/// Recognises a call that several workers make because they run the same script. Only the first
/// worker's takes effect, so a slow worker cannot undo what a fast one has done since.
class RepeatedCalls {
 public:
  /// Runs `apply`, unless another worker has already made this call more often than `worker`.
  /// `digest` identifies the call. A call whose `apply` throws is not counted.
  template <class Apply>
  void apply_once(int worker, std::uint64_t digest, Apply apply) {
    if (!is_repeat(worker, digest)) apply();
    count(worker, digest);
  }

 private:
  static constexpr std::size_t kMostRemembered = std::size_t{1} << 17;

  bool is_repeat(int worker, std::uint64_t digest) const;
  void count(int worker, std::uint64_t digest);

  std::unordered_map<std::uint64_t, std::map<int, std::uint64_t>> counts_;  // By call and worker.
  std::deque<std::uint64_t> oldest_first_;
};

}  // namespace thinwire::kv
