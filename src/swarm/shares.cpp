#include "swarm/shares.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace thinwire::p2p {
namespace {

double sum_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

std::vector<double> relative_speeds(const std::vector<std::optional<double>>& bandwidths) {
  std::vector<double> positive;
  for (const auto& bandwidth : bandwidths) {
    if (bandwidth && !(std::isfinite(*bandwidth) && *bandwidth >= 0))
      throw std::invalid_argument("a bandwidth must be finite and not negative");
    if (bandwidth > 0.0) positive.push_back(*bandwidth);
  }
  // Speeds are scaled to fractions of the fastest, so that no sum overflows.
  const double fastest = positive.empty() ? 1 : std::ranges::max(positive);
  for (double& speed : positive) speed /= fastest;
  const double mean =
      positive.empty() ? 1 : sum_of(positive) / static_cast<double>(positive.size());
  std::vector<double> speeds;
  speeds.reserve(bandwidths.size());
  for (const auto& bandwidth : bandwidths)
    speeds.push_back(bandwidth ? *bandwidth / fastest : mean);
  if (sum_of(speeds) == 0) throw std::invalid_argument("no member has any bandwidth");
  return speeds;
}

// A member that reduces the fraction f needs the time (1 + (members - 2) f) / speed. The optimum
// gives all reducers the same time. A member that exceeds that time even with f = 0 reduces
// nothing. The result is proportional to the fractions.
std::vector<double> unscaled_fractions(std::vector<double> speeds) {
  const double extra_transfers = static_cast<double>(speeds.size()) - 2;
  std::vector<double> fastest = speeds;
  std::ranges::sort(fastest, std::greater());
  const auto time = [&] {
    return (extra_transfers + static_cast<double>(fastest.size())) / sum_of(fastest);
  };
  while (extra_transfers > 0 && time() * fastest.back() < 1) fastest.pop_back();
  const double common_time = time();
  for (double& speed : speeds)
    speed = extra_transfers > 0 ? std::max(common_time * speed - 1, 0.0) : speed > 0;
  return speeds;
}

}  // namespace

std::vector<std::size_t> balance_shares(std::size_t count,
                                        const std::vector<std::optional<double>>& bandwidths) {
  const std::vector<double> weights = unscaled_fractions(relative_speeds(bandwidths));
  const auto values = static_cast<double>(count);
  const double total = sum_of(weights);
  std::vector<std::size_t> shares;
  std::size_t remaining = count;
  for (const double weight : weights)
    remaining -=
        shares.emplace_back(std::min(static_cast<std::size_t>(values * weight / total), remaining));
  // Hands out the values that rounding down left over, by the highest-averages method.
  for (; remaining > 0; --remaining) {
    std::size_t best = 0;
    const auto priority = [&](std::size_t i) {
      return weights[i] / static_cast<double>(shares[i] + 1);
    };
    for (std::size_t i = 1; i < shares.size(); ++i) best = priority(i) > priority(best) ? i : best;
    ++shares[best];
  }
  return shares;
}

namespace {

// Measurements are noisy, so those within a factor of 2 of the best count as equal to the best.
std::vector<std::optional<double>> bandwidths_of(const RoundGroup& group) {
  double best = 0;
  for (const Member& member : group.members) {
    if (member.can_reduce() && member.bandwidth.measured)
      best = std::max(best, member.bandwidth.bytes_per_second.value_or(0));
  }
  std::vector<std::optional<double>> bandwidths;
  for (const Member& member : group.members) {
    const auto& [speed, measured] = member.bandwidth;
    bandwidths.push_back(!member.can_reduce() ? 0.0 : measured && speed > best / 2 ? best : speed);
  }
  return bandwidths;
}

}  // namespace

std::vector<std::size_t> assign_reducers(const std::vector<std::size_t>& counts,
                                         const RoundGroup& group) {
  const std::size_t total = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  std::vector<std::size_t> remaining = balance_shares(total, bandwidths_of(group));
  std::vector<std::size_t> reducers;
  std::size_t member = 0;
  for (std::size_t count : counts) {
    std::size_t& reducer = reducers.emplace_back();
    for (std::size_t max_overlap = 0; count > 0; member += remaining[member] == 0 ? 1 : 0) {
      const std::size_t overlap = std::min(count, remaining[member]);
      if (overlap > max_overlap) reducer = member;
      max_overlap = std::max(max_overlap, overlap);
      count -= overlap;
      remaining[member] -= overlap;
    }
  }
  return reducers;
}

}  // namespace thinwire::p2p
