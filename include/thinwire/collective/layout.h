#pragma once

#include <vector>

namespace thinwire {

/// Which ranks share a host. Hosts are numbered in the order of their first ranks.
class Layout {
 public:
  /// One label for each rank, equal for those that share a host.
  explicit Layout(const std::vector<int>& labels);

  int host_count() const { return static_cast<int>(ranks_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  /// For each rank.
  const std::vector<int>& hosts() const { return hosts_; }

  /// Several hosts with the same number of ranks, and more than one each. Collectives then go in
  /// two hops, so that no value crosses between two hosts twice.
  bool two_level() const;

 private:
  std::vector<int> hosts_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace thinwire
