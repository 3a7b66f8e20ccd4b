#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "thinwire/thinwire.h"

namespace thinwire::test {

using Floats = std::vector<float>;

inline Floats normal(std::size_t count, unsigned seed, float deviation = 1) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> draw;
  Floats values(count);
  for (float& value : values) value = draw(engine) * deviation;
  return values;
}

/// Unlike ==, tells NaNs and zeros apart as the wire would.
inline bool same_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

template <class Exact>
double relative_squared_error(const Floats& got, const Exact& exact) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double value = exact[i];
    error += (got[i] - value) * (got[i] - value);
    norm += value * value;
  }
  return error / norm;
}

/// The message of the `Expected` that `action` throws. Anything else fails the test.
template <class Expected, class Action>
std::string message_of(Action action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

inline std::string read_file(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  return {std::istreambuf_iterator(stream), {}};
}

struct ScratchFile {
  ScratchFile() = default;
  ScratchFile(const ScratchFile&) = delete;
  ~ScratchFile() { std::remove(path.c_str()); }

  const std::string path = std::filesystem::temp_directory_path() /
                           ("thinwire-test-" + std::to_string(std::random_device()()));
};

/// A group whose ranks all run in simulated time.
struct Simulation {
  explicit Simulation(int size, const GroupOptions& options = {}, const LinkModel& links = {},
                      const std::function<void(Endpoint&)>& adapt = {})
      : network(loop, size, links) {
    for (int rank = 0; rank < size; ++rank) {
      Endpoint endpoint = network.endpoint(rank);
      if (adapt) adapt(endpoint);
      ranks.emplace_back(std::move(endpoint), options);
    }
  }

  /// `start(group)` on each rank.
  template <class Start>
  std::vector<Future> start(Start start) {
    std::vector<Future> futures;
    futures.reserve(ranks.size());
    for (Group& group : ranks) futures.push_back(start(group));
    return futures;
  }

  template <class Start>
  void run(Start start_one) {
    for (const Future& future : start(start_one)) ranks[0].wait(future);
  }

  /// Different values on each rank.
  std::vector<Floats> data(std::size_t count, unsigned seed = 0) const {
    std::vector<Floats> values;
    values.reserve(ranks.size());
    for (const Group& group : ranks) values.push_back(normal(count, 100 * seed + group.rank()));
    return values;
  }

  std::shared_ptr<SimulatedLoop> loop = std::make_shared<SimulatedLoop>();
  MemoryNetwork network;
  std::vector<Group> ranks;
};

}  // namespace thinwire::test
